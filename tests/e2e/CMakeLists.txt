# The server with planted faults, to show that the guard can fail. The linker diverts the calls of
# batch_builder::build and pool_memory::rings, so the product needs no switch for them.
set(build_symbol _ZN6troupe5cache13batch_builder5buildENS_9step_planE)
set(rings_symbol _ZNK6troupe6worker11pool_memory5ringsERKNS_14cache_geometryEii)
add_executable(troupe_mistranslating mistranslation.cpp $<TARGET_OBJECTS:troupe>)
target_link_libraries(troupe_mistranslating PRIVATE
                      $<TARGET_PROPERTY:troupe,LINK_LIBRARIES> troupe::prefix_cache troupe::worker)
target_link_options(troupe_mistranslating PRIVATE
                    "LINKER:--wrap=${build_symbol},--wrap=${rings_symbol}")
target_compile_definitions(troupe_mistranslating PRIVATE
                           BUILD_SYMBOL="${build_symbol}" RINGS_SYMBOL="${rings_symbol}")

set(compute_symbol
    _ZN6troupe6worker7sampler7computeERKNS0_13sampling_stepENS_7kernels6matrixIKNS5_4bf16EEE)
add_executable(troupe_draft_probe draft_probe.cpp)
target_link_libraries(troupe_draft_probe PRIVATE troupe::worker troupe::kernel_harness
                                                 troupe::test_support)
target_link_options(troupe_draft_probe PRIVATE "LINKER:--wrap=${compute_symbol}")
target_compile_definitions(troupe_draft_probe PRIVATE COMPUTE_SYMBOL="${compute_symbol}")
