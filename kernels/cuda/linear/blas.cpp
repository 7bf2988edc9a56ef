#include "troupe/kernels/cuda/linear/blas.hpp"

#include <compare>
#include <map>

#include <cublasLt.h>
#include <dlfcn.h>

namespace troupe::kernels::cuda {
namespace {

constexpr std::int64_t workspace_bytes = std::int64_t{32} << 20U;
/// Every prompt length is a shape of its own. At this many, the plans are dropped and made anew.
constexpr std::size_t max_plans = 8192;

/// Merely loading cuBLASLt takes 146 MB of memory, so a server on the CPU must not link it. Once
/// loaded, it stays. The toolkit of the build is tried after the system's usual places.
void* find_in_library(const char* symbol) {
  static const std::string file = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
  static void* const library = [] {
    void* const usual = dlopen(file.c_str(), RTLD_NOW);
    return usual != nullptr ? usual
                            : dlopen((TROUPE_CUDA_LIBRARY_DIR "/" + file).c_str(), RTLD_NOW);
  }();
  void* const found = library != nullptr ? dlsym(library, symbol) : nullptr;
  if (found == nullptr) {
    throw failure(errc::invalid_options, "a GPU needs cuBLASLt, but " + file + " did not load");
  }
  return found;
}

/// The function of that name, looked up once. Those that end in `_internal` are what the header's
/// inline functions call.
#define TROUPE_BLAS(name)                                                                      \
  [] {                                                                                         \
    static auto* const function = reinterpret_cast<decltype(&(name))>(find_in_library(#name)); \
    return function;                                                                           \
  }()

void check_blas(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw failure(status == CUBLAS_STATUS_ALLOC_FAILED ? errc::out_of_memory : errc::worker_failed,
                  std::string("cuBLASLt failed to ") + action + ": " +
                      TROUPE_BLAS(cublasLtGetStatusString)(status));
  }
}

/// All that the choice of an algorithm may depend on, of one row-major matrix.
struct operand {
  cudaDataType type;
  std::int32_t rows;
  std::int32_t columns;
  std::int64_t stride;
  std::int64_t step;
  std::uint32_t alignment;  ///< In bytes, of every batch's first element.

  friend auto operator<=>(const operand&, const operand&) = default;
};

template <class T>
operand describe(matrix<T> values, std::int64_t step) {
  constexpr std::uint64_t most_that_helps = 16;
  const auto bits = reinterpret_cast<std::uintptr_t>(values.data) |
                    (static_cast<std::uint64_t>(step) * sizeof(T)) | most_that_helps;
  return {sizeof(T) == 4   ? CUDA_R_32F
          : sizeof(T) == 2 ? CUDA_R_16BF
                           : CUDA_R_8F_E4M3,
          values.rows,
          values.columns,
          values.stride,
          step,
          1U << std::countr_zero(bits)};
}

enum class scaling : std::uint8_t { none, by_row, by_block };

struct problem {
  operand out;
  operand in;
  operand weight;
  bool inputs_are_rows;
  std::int32_t batches;
  scaling scales = scaling::none;

  friend auto operator<=>(const problem&, const problem&) = default;
};

/// cuBLASLt is column-major, so it sees each matrix transposed and computes `weight * in^T`.
struct plan {
  cublasLtMatmulDescOpaque_t product;
  cublasLtMatrixLayoutOpaque_t out;
  cublasLtMatrixLayoutOpaque_t in;
  cublasLtMatrixLayoutOpaque_t weight;
  cublasLtMatmulAlgo_t algorithm;
};

template <class Setter, class Object, class Attribute, class Value>
void set(Setter setter, Object& object, Attribute attribute, Value value) {
  check_blas(setter(&object, attribute, &value, sizeof value), "describe a product");
}

void lay_out(cublasLtMatrixLayoutOpaque_t& layout, const operand& values, std::int32_t batches) {
  check_blas(TROUPE_BLAS(cublasLtMatrixLayoutInit_internal)(
                 &layout, sizeof layout, values.type, values.columns, values.rows, values.stride),
             "describe a matrix");
  const auto setter = TROUPE_BLAS(cublasLtMatrixLayoutSetAttribute);
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, values.step);
}

cublasLtMatmulPreferenceOpaque_t preferences_for(const problem& shape) {
  cublasLtMatmulPreferenceOpaque_t wishes;
  check_blas(TROUPE_BLAS(cublasLtMatmulPreferenceInit_internal)(&wishes, sizeof wishes),
             "describe a product");
  const auto setter = TROUPE_BLAS(cublasLtMatmulPreferenceSetAttribute);
  set(setter, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other schemes round the partial sums of a split product to the output's type.
  set(setter, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shape.weight.alignment);
  set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shape.in.alignment);
  set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shape.out.alignment);
  set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shape.out.alignment);
  return wishes;
}

/// Of an FP8 product.
struct operand_scales {
  const float* in = nullptr;
  const float* weight = nullptr;
};

void set_scales([[maybe_unused]] cublasLtMatmulDescOpaque_t& product, [[maybe_unused]] scaling kind,
                [[maybe_unused]] operand_scales scales) {
#if CUBLAS_VERSION >= 120900
  if (kind == scaling::none) {
    return;
  }
  const auto setter = TROUPE_BLAS(cublasLtMatmulDescSetAttribute);
  const bool by_row = kind == scaling::by_row;
  constexpr std::int32_t rows = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  set(setter, product, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
      by_row ? rows : std::int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F});
  set(setter, product, CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
      by_row ? rows : std::int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F});
  set(setter, product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales.weight);
  set(setter, product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales.in);
#endif
}

plan make_plan(cublasLtHandle_t handle, const problem& shape, operand_scales scales) {
  plan made{};
  check_blas(TROUPE_BLAS(cublasLtMatmulDescInit_internal)(&made.product, sizeof made.product,
                                                          CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "describe a product");
  set(TROUPE_BLAS(cublasLtMatmulDescSetAttribute), made.product, CUBLASLT_MATMUL_DESC_TRANSA,
      shape.inputs_are_rows ? CUBLAS_OP_N : CUBLAS_OP_T);
  set_scales(made.product, shape.scales, scales);
  lay_out(made.out, shape.out, shape.batches);
  lay_out(made.in, shape.in, shape.batches);
  lay_out(made.weight, shape.weight, shape.batches);
  auto wishes = preferences_for(shape);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const auto status =
      TROUPE_BLAS(cublasLtMatmulAlgoGetHeuristic)(handle, &made.product, &made.weight, &made.in,
                                                  &made.out, &made.out, &wishes, 1, &best, &found);
  check_blas(status == CUBLAS_STATUS_SUCCESS && found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : status,
             "find an algorithm");
  made.algorithm = best.algo;
  return made;
}

}  // namespace

class blas::library {
public:
  explicit library(cudaStream_t stream) : stream_(stream) {
    check_blas(TROUPE_BLAS(cublasLtCreate)(&handle_), "start");
  }
  library(const library&) = delete;
  library& operator=(const library&) = delete;
  ~library() { destroy_(handle_); }

  template <class Out, class In>
  void multiply(matrix<Out> out, matrix<const In> in, matrix<const In> weight,
                const product_options& options, scaling kind = scaling::none,
                operand_scales scales = {}) {
    if (out.empty() || options.batches == 0) {
      return;
    }
    auto& chosen = plan_for(
        {describe(out, options.out_step), describe(in, options.in_step),
         describe(weight, options.weight_step), options.inputs_are_rows, options.batches, kind},
        scales);
    set_scales(chosen.product, kind, scales);
    const float one = 1;
    const float zero = 0;
    check_blas(TROUPE_BLAS(cublasLtMatmul)(handle_, &chosen.product, &one, weight.data,
                                           &chosen.weight, in.data, &chosen.in, &zero, out.data,
                                           &chosen.out, out.data, &chosen.out, &chosen.algorithm,
                                           workspace_.get(), workspace_bytes, stream_),
               "multiply");
  }

private:
  plan& plan_for(const problem& shape, operand_scales scales) {
    if (const auto known = plans_.find(shape); known != plans_.end()) {
      return known->second;
    }
    if (plans_.size() == max_plans) {
      plans_.clear();
    }
    return plans_.emplace(shape, make_plan(handle_, shape, scales)).first->second;
  }

  decltype(&cublasLtDestroy) destroy_ = TROUPE_BLAS(cublasLtDestroy);
  cudaStream_t stream_;
  memory workspace_ = allocate_on_device(workspace_bytes);
  cublasLtHandle_t handle_ = nullptr;
  std::map<problem, plan> plans_;
};

blas::blas(const context& on) : library_(std::make_unique<library>(on.stream())) {}

blas::~blas() = default;

void blas::multiply(matrix<bf16> out, matrix<const bf16> in, matrix<const bf16> weight,
                    const product_options& options) {
  library_->multiply(out, in, weight, options);
}

void blas::multiply(matrix<float> out, matrix<const bf16> in, matrix<const bf16> weight,
                    const product_options& options) {
  library_->multiply(out, in, weight, options);
}

bool blas::takes_fp8(const weight_matrix& weight) {
  constexpr std::size_t least_version = 120900;
  const bool has_its_layout = weight.scale_columns == 0 || weight.scale_rows > 1;
  return CUBLAS_VERSION >= least_version && TROUPE_BLAS(cublasLtGetVersion)() >= least_version &&
         has_its_layout && weight.rows % 16 == 0;
}

void blas::multiply(matrix<bf16> out, const fp8_rows& in, const weight_matrix& weight) {
  const matrix<const std::byte> values{weight.data, weight.rows, in.values.columns,
                                       weight.row_bytes};
  library_->multiply<bf16, std::byte>(
      out, in.values, values, {}, weight.scale_columns == 0 ? scaling::by_row : scaling::by_block,
      {in.scales.data, weight.scales.data});
}

}  // namespace troupe::kernels::cuda
