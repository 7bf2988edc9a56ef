// Moving MLA's rows into and out of the pages. A warp takes a row.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int block_rows = 4;
constexpr int block_threads = block_rows * warp_size;

__global__ void __launch_bounds__(block_threads) store_cached_rows(mla_store_op op) {
  constexpr int pairs = mla_latent_size / 2 / warp_size;
  const int lane = threadIdx.x % warp_size;
  const int token = blockIdx.x * block_rows + threadIdx.x / warp_size;
  allow_next_kernel();
  float2 norm[pairs];
#pragma unroll
  for (int at = 0; at < pairs; ++at) {
    norm[at] = reinterpret_cast<const float2*>(op.norm)[at * warp_size + lane];
  }
  await_inputs();
  if (token >= op.rows.rows) {
    return;
  }

  const row_slot slot = op.slots[token];
  const auto* from = reinterpret_cast<const std::uint32_t*>(op.rows.row(token)) + lane;
  const std::uint32_t shared_key = from[pairs * warp_size];
  float2 latent[pairs];
  float squares = 0;
#pragma unroll
  for (int at = 0; at < pairs; ++at) {
    latent[at] = unpack(from[at * warp_size]);
    squares += latent[at].x * latent[at].x + latent[at].y * latent[at].y;
  }
  const float scale = rsqrtf(warp_sum(squares) / mla_latent_size + op.norm_epsilon);
  auto* to = reinterpret_cast<std::uint32_t*>(op.cache.row(slot.page, slot.row)) + lane;
#pragma unroll
  for (int at = 0; at < pairs; ++at) {
    to[at * warp_size] = pack(latent[at].x * scale * norm[at].x, latent[at].y * scale * norm[at].y);
  }
  to[pairs * warp_size] = shared_key;
}

__global__ void __launch_bounds__(block_threads)
    gather_cached_rows(matrix<bf16> out, paged_rows cache, const context_block* blocks,
                       int block_count, const physical_page* pages) {
  const int row = blockIdx.x * block_rows + threadIdx.x / warp_size;
  await_inputs();
  if (row >= out.rows) {
    return;
  }
  int found = 0;
  for (int end = block_count; end - found > 1;) {
    const int middle = (found + end) / 2;
    (blocks[middle].first_row <= row ? found : end) = middle;
  }
  const context_block block = blocks[found];
  const int position = block.position + row - block.first_row;
  const auto* from = reinterpret_cast<const uint4*>(
      cache.row(pages[block.first_page + position / page_tokens], position % page_tokens));
  auto* to = reinterpret_cast<uint4*>(out.row(row));
  for (int at = threadIdx.x % warp_size; at < cache.columns / row_alignment; at += warp_size) {
    to[at] = from[at];
  }
}

}  // namespace

void cuda_backend::mla_store(const mla_store_op& op) {
  if (!op.rows.empty()) {
    launch(context_, store_cached_rows, {dim3(ceil_div(op.rows.rows, block_rows)), block_threads},
           op);
  }
}

void cuda_backend::gather_rows(const gather_rows_op& op) {
  if (op.blocks.empty()) {
    return;
  }
  const context_block& last = op.blocks.host.back();
  const std::int32_t rows = last.first_row + last.rows;
  TROUPE_ENSURE(rows <= op.out.rows);
  launch(context_, gather_cached_rows, {dim3(ceil_div(rows, block_rows)), block_threads},
         op.out.row_range(0, rows), op.cache, op.blocks.device, op.blocks.size(), op.pages);
}

}  // namespace troupe::kernels::cuda
