// Chooses a product's kernel and tile, by the instruction set and the number of rows.
#include "troupe/kernels/cpu/matmul.hpp"

#include "troupe/kernels/cpu/matmul_added.hpp"
#include "troupe/kernels/cpu/matmul_amx.hpp"
#include "troupe/kernels/cpu/matmul_blocked.hpp"
#include "troupe/kernels/cpu/matmul_streamed.hpp"

namespace troupe::kernels::cpu {
namespace {

constexpr std::int32_t most_streamed_rows = 24;

/// Transposing the weights pays sooner if they are short, as each dot product ends in a reduction.
bool is_streamed(const product& job) {
  return job.in.rows <= (job.in.columns < 512 ? most_streamed_rows / 2 : most_streamed_rows);
}

template <class Arithmetic>
TROUPE_INLINE void multiply_in_16_registers(const product& job) {
  const auto rows = job.in.rows;
  if (!is_streamed(job)) {
    blocked_product<Arithmetic, 2>::run(job);
  } else if (rows == 4 || rows == 7 || rows == 8) {  // A pass less. With twelve sums, one spills.
    streamed_product<Arithmetic, 4, 2>::run(job);
  } else {
    streamed_product<Arithmetic, 3, 3>::run(job);
  }
}

#ifdef __x86_64__
/// With fewer rows, the vector units keep up with memory.
constexpr std::int32_t fewest_amx_rows = 5;

template <class Arithmetic>
TROUPE_INLINE void multiply_in_32_registers(const product& job) {
  if (is_streamed(job)) {
    streamed_product<Arithmetic, 6, 4>::run(job);
  } else {
    blocked_product<Arithmetic, 4>::run(job);
  }
}

__attribute__((target("avx2,fma"))) void multiply_avx2(const product& job) {
  multiply_in_16_registers<widening<8>>(job);
}

__attribute__((target("avx512f,avx512bw,avx512vl,fma"))) void multiply_avx512(const product& job) {
  multiply_in_32_registers<widening<16>>(job);
}

__attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16,fma"), flatten)) void
multiply_avx512_bf16(const product& job) {
  multiply_in_32_registers<paired>(job);
}

__attribute__((target("avx2,fma"))) void add_avx2(const addition& job) {
  added_product<8, 1>::run(job);
}

__attribute__((target("avx512f,avx512bw,avx512vl,fma"))) void add_avx512(const addition& job) {
  added_product<16, 2>::run(job);
}
#endif

instruction_set find_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    if (!__builtin_cpu_supports("avx512bf16")) {
      return instruction_set::avx512;
    }
    if (request_amx()) {
      return instruction_set::amx;
    }
    // Intel's dot product on vectors is slower than the two multiplications that it replaces.
    return __builtin_cpu_is("intel") ? instruction_set::avx512 : instruction_set::avx512_bf16;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return instruction_set::avx2;
  }
#endif
  return instruction_set::baseline;
}

void multiply(const product& job, instruction_set instructions) {
  if (job.in.empty()) {
    return;
  }
  switch (instructions) {
#ifdef __x86_64__
    case instruction_set::amx:
      return job.in.rows < fewest_amx_rows ? multiply_avx512(job) : multiply_amx(job);
    case instruction_set::avx512_bf16:
      return multiply_avx512_bf16(job);
    case instruction_set::avx512:
      return multiply_avx512(job);
    case instruction_set::avx2:
      return multiply_avx2(job);
#endif
    default:
      return multiply_in_16_registers<widening<4>>(job);
  }
}

}  // namespace

instruction_set best_instruction_set() {
  static const instruction_set best = find_instruction_set();
  return best;
}

std::int32_t matmul_column_unit(std::int32_t rows) {
  const auto best = best_instruction_set();
  const bool has_wide_panels =
      best == instruction_set::avx512 || best == instruction_set::avx512_bf16;
  return has_wide_panels && rows > most_streamed_rows ? matmul_block_columns
                                                      : matmul_block_columns / 2;
}

void matmul(matrix<float> out, matrix<const bf16> in, matrix<const bf16> weight,
            instruction_set instructions) {
  multiply({out, {}, in, weight}, instructions);
}

void matmul(matrix<bf16> out, matrix<const bf16> in, matrix<const bf16> weight,
            instruction_set instructions) {
  multiply({{}, out, in, weight}, instructions);
}

void add_product(matrix<float> out, matrix<const float> left, matrix<const bf16> right,
                 [[maybe_unused]] instruction_set instructions) {
  const addition job{out, left, right};
#ifdef __x86_64__
  if (instructions != instruction_set::baseline) {
    return instructions == instruction_set::avx2 ? add_avx2(job) : add_avx512(job);
  }
#endif
  added_product<4, 1>::run(job);
}

}  // namespace troupe::kernels::cpu
