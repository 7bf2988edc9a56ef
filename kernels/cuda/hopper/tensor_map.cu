#include "troupe/kernels/cuda/context.hpp"
#include "troupe/kernels/cuda/hopper/panel.cuh"
#include "troupe/kernels/cuda/hopper/tensor_map.hpp"

namespace troupe::kernels::cuda::hopper {
namespace {

constexpr std::size_t max_rank = 5;

/// Found through the runtime, so that the program starts on a machine without a driver.
auto* find_encoder() {
  constexpr const char* name = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const auto status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const auto status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check(status == cudaSuccess && function == nullptr ? cudaErrorSymbolNotFound : status,
        "find the driver's tensor map encoder");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMap encode_map(CUtensorMapDataType type, CUtensorMapSwizzle swizzle, const bf16* data,
                       std::int64_t columns, cuuint32_t box_columns,
                       std::initializer_list<tensor_axis> axes, fetch_size fetched) {
  static auto* const encode = find_encoder();
  TROUPE_ENSURE(axes.size() < max_rank);
  cuuint64_t sizes[max_rank] = {static_cast<cuuint64_t>(columns)};
  cuuint64_t byte_strides[max_rank - 1] = {};
  cuuint32_t box[max_rank] = {box_columns};
  constexpr cuuint32_t steps[max_rank] = {1, 1, 1, 1, 1};
  cuuint32_t rank = 1;
  for (const auto& axis : axes) {
    sizes[rank] = axis.size;
    byte_strides[rank - 1] = axis.stride * sizeof(bf16);
    box[rank++] = axis.box;
  }
  CUtensorMap map;
  const CUresult encoded = encode(&map, type, rank, const_cast<bf16*>(data), sizes, byte_strides,
                                  box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                  fetched == fetch_size::line ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                                              : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  TROUPE_ENSURE(encoded == CUDA_SUCCESS);
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const bf16* data, std::int64_t columns,
                            std::initializer_list<tensor_axis> axes, fetch_size fetched) {
  return encode_map(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_SWIZZLE_128B, data, columns,
                    panel_columns, axes, fetched);
}

CUtensorMap make_plain_map(const bf16* data, std::int64_t columns, std::int32_t box_columns,
                           std::initializer_list<tensor_axis> axes) {
  constexpr int each = plain_element_bytes / sizeof(bf16);
  return encode_map(CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE, data,
                    columns / each, box_columns / each, axes, fetch_size::line);
}

}  // namespace troupe::kernels::cuda::hopper
