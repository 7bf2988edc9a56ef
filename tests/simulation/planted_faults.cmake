# Faults that the simulation must catch: for each a file, a piece of it, and what replaces that.
# Run as a script with FAULT and ORIGINAL set, this writes the altered file, <FAULT>.cpp.
set(planted_faults skipped_translation misfiled_checkpoint uncleared_state leaked_lock shared_write
                   crossed_tenants starved_tenant published_draft read_without_mask
                   missing_fence early_restore trusted_read early_mask)

# The virtual id, brought into range, stands for the physical one.
set(skipped_translation_file actors/cache_manager/batch_builder.cpp)
set(skipped_translation_old "places.translate(page)")
set(skipped_translation_new "std::bit_cast<physical_page>(page.value() - slot_table::first_id)")

# A checkpoint is filed one token early.
set(misfiled_checkpoint_file actors/cache_manager/mamba_radix_cache.cpp)
set(misfiled_checkpoint_old "tokens.first(written.wish.length)")
set(misfiled_checkpoint_new "tokens.first(std::max(written.wish.length - 1, held.lock->end() + 1))")

set(uncleared_state_file actors/cache_manager/mamba_radix_cache.cpp)
set(uncleared_state_old "places().clear(fresh)")
set(uncleared_state_new "")

# Only a cancelled sequence ends with pages that it has not reached.
set(leaked_lock_file actors/cache_manager/mamba_radix_cache.cpp)
set(leaked_lock_old "unlock(*held.lock)")
set(leaked_lock_new [[
  if (reason != departure_reason::ended || pages_for(held.lock->end()) == std::ssize(held.pages) ||
      !reuse_)
    unlock(*held.lock)]])

# A hit that ends inside a page appends to the cached page itself.
set(shared_write_file actors/cache_manager/mamba_radix_cache.cpp)
set(shared_write_old
    "places().copy(radix_tree::partial_page_of(start), held.pages[match.hit / page_tokens])")
set(shared_write_new [[
  pool_.hold(radix_tree::partial_page_of(start));
  pool_.release(
      std::exchange(held.pages[match.hit / page_tokens], radix_tree::partial_page_of(start)))]])

# The tree tells salts apart, but not tenants.
set(crossed_tenants_file actors/cache_manager/radix_tree.cpp)
set(crossed_tenants_old "(owner)")
set(crossed_tenants_new "(cache_namespace{.salt = owner.salt})")

# No tenant gives a seat to another.
set(starved_tenant_file actors/scheduler/preemption.cpp)
set(starved_tenant_old "&one.tenant() != &claimant.tenant()")
set(starved_tenant_new "false")

# The rows of rejected drafts stay with the sequence, and reach the cache with it.
set(published_draft_file actors/cache_manager/batch_builder.cpp)
set(published_draft_old "sequence.computed -= sampled.rejected_drafts")
set(published_draft_new "")

# A token that was drawn without its mask reaches the reader.
set(read_without_mask_file actors/scheduler/scheduled_sequence.cpp)
set(read_without_mask_old "leaving == departure_reason::abandoned")
set(read_without_mask_new "false")

# A step gets the mask that is meant for the step before it.
set(early_mask_file actors/scheduler/masks.cpp)
set(early_mask_old "reader->steps_in_flight > 1")
set(early_mask_new "false")

# An evicted entry's place is used again while its copy to the host is still to run.
set(missing_fence_file actors/cache_manager/copy_fences.cpp)
set(missing_fence_old "job <= last_fence_")
set(missing_fence_new "true")

# A sequence runs before its hit has arrived from the host.
set(early_restore_file actors/cache_manager/cache_tiers.cpp)
set(early_restore_old "jobs_.is_open(restores_.at(id).job)")
set(early_restore_new "false")

# What a failed read has left in the host's blocks counts as the entry.
set(trusted_read_file actors/cache_manager/disk_tier.cpp)
set(trusted_read_old "!job.failed && read.is_wanted")
set(trusted_read_new "read.is_wanted")

if(CMAKE_SCRIPT_MODE_FILE)
  file(READ "${ORIGINAL}" source)
  string(REPLACE "${${FAULT}_old}" "${${FAULT}_new}" altered "${source}")
  if(altered STREQUAL source)
    message(FATAL_ERROR "${ORIGINAL} no longer contains '${${FAULT}_old}'")
  endif()
  file(WRITE "${FAULT}.cpp" "#include <bit>\n${altered}")
endif()
