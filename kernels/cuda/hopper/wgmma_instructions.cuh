// The wgmma instruction for each width. Inline PTX must spell out every register, hence the macros.
// Use it through wgmma.cuh.
#pragma once

#include <cstdint>

namespace troupe::kernels::cuda::hopper::detail {

template <int N>
struct instruction;

// clang-format off
#define TROUPE_FOUR_(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TROUPE_NAMES_8 "%0, %1, %2, %3"
#define TROUPE_NAMES_16 TROUPE_NAMES_8 ", %4, %5, %6, %7"
#define TROUPE_NAMES_24 TROUPE_NAMES_16 ", %8, %9, %10, %11"
#define TROUPE_NAMES_32 TROUPE_NAMES_24 ", %12, %13, %14, %15"
#define TROUPE_NAMES_40 TROUPE_NAMES_32 ", %16, %17, %18, %19"
#define TROUPE_NAMES_48 TROUPE_NAMES_40 ", %20, %21, %22, %23"
#define TROUPE_NAMES_56 TROUPE_NAMES_48 ", %24, %25, %26, %27"
#define TROUPE_NAMES_64 TROUPE_NAMES_56 ", %28, %29, %30, %31"
#define TROUPE_NAMES_72 TROUPE_NAMES_64 ", %32, %33, %34, %35"
#define TROUPE_NAMES_80 TROUPE_NAMES_72 ", %36, %37, %38, %39"
#define TROUPE_NAMES_88 TROUPE_NAMES_80 ", %40, %41, %42, %43"
#define TROUPE_NAMES_96 TROUPE_NAMES_88 ", %44, %45, %46, %47"
#define TROUPE_NAMES_104 TROUPE_NAMES_96 ", %48, %49, %50, %51"
#define TROUPE_NAMES_112 TROUPE_NAMES_104 ", %52, %53, %54, %55"
#define TROUPE_NAMES_120 TROUPE_NAMES_112 ", %56, %57, %58, %59"
#define TROUPE_NAMES_128 TROUPE_NAMES_120 ", %60, %61, %62, %63"
#define TROUPE_NAMES_136 TROUPE_NAMES_128 ", %64, %65, %66, %67"
#define TROUPE_NAMES_144 TROUPE_NAMES_136 ", %68, %69, %70, %71"
#define TROUPE_NAMES_152 TROUPE_NAMES_144 ", %72, %73, %74, %75"
#define TROUPE_NAMES_160 TROUPE_NAMES_152 ", %76, %77, %78, %79"
#define TROUPE_NAMES_168 TROUPE_NAMES_160 ", %80, %81, %82, %83"
#define TROUPE_NAMES_176 TROUPE_NAMES_168 ", %84, %85, %86, %87"
#define TROUPE_NAMES_184 TROUPE_NAMES_176 ", %88, %89, %90, %91"
#define TROUPE_NAMES_192 TROUPE_NAMES_184 ", %92, %93, %94, %95"
#define TROUPE_NAMES_200 TROUPE_NAMES_192 ", %96, %97, %98, %99"
#define TROUPE_NAMES_208 TROUPE_NAMES_200 ", %100, %101, %102, %103"
#define TROUPE_NAMES_216 TROUPE_NAMES_208 ", %104, %105, %106, %107"
#define TROUPE_NAMES_224 TROUPE_NAMES_216 ", %108, %109, %110, %111"
#define TROUPE_NAMES_232 TROUPE_NAMES_224 ", %112, %113, %114, %115"
#define TROUPE_NAMES_240 TROUPE_NAMES_232 ", %116, %117, %118, %119"
#define TROUPE_NAMES_248 TROUPE_NAMES_240 ", %120, %121, %122, %123"
#define TROUPE_NAMES_256 TROUPE_NAMES_248 ", %124, %125, %126, %127"

#define TROUPE_SUMS_8 TROUPE_FOUR_(0)
#define TROUPE_SUMS_16 TROUPE_SUMS_8, TROUPE_FOUR_(4)
#define TROUPE_SUMS_24 TROUPE_SUMS_16, TROUPE_FOUR_(8)
#define TROUPE_SUMS_32 TROUPE_SUMS_24, TROUPE_FOUR_(12)
#define TROUPE_SUMS_40 TROUPE_SUMS_32, TROUPE_FOUR_(16)
#define TROUPE_SUMS_48 TROUPE_SUMS_40, TROUPE_FOUR_(20)
#define TROUPE_SUMS_56 TROUPE_SUMS_48, TROUPE_FOUR_(24)
#define TROUPE_SUMS_64 TROUPE_SUMS_56, TROUPE_FOUR_(28)
#define TROUPE_SUMS_72 TROUPE_SUMS_64, TROUPE_FOUR_(32)
#define TROUPE_SUMS_80 TROUPE_SUMS_72, TROUPE_FOUR_(36)
#define TROUPE_SUMS_88 TROUPE_SUMS_80, TROUPE_FOUR_(40)
#define TROUPE_SUMS_96 TROUPE_SUMS_88, TROUPE_FOUR_(44)
#define TROUPE_SUMS_104 TROUPE_SUMS_96, TROUPE_FOUR_(48)
#define TROUPE_SUMS_112 TROUPE_SUMS_104, TROUPE_FOUR_(52)
#define TROUPE_SUMS_120 TROUPE_SUMS_112, TROUPE_FOUR_(56)
#define TROUPE_SUMS_128 TROUPE_SUMS_120, TROUPE_FOUR_(60)
#define TROUPE_SUMS_136 TROUPE_SUMS_128, TROUPE_FOUR_(64)
#define TROUPE_SUMS_144 TROUPE_SUMS_136, TROUPE_FOUR_(68)
#define TROUPE_SUMS_152 TROUPE_SUMS_144, TROUPE_FOUR_(72)
#define TROUPE_SUMS_160 TROUPE_SUMS_152, TROUPE_FOUR_(76)
#define TROUPE_SUMS_168 TROUPE_SUMS_160, TROUPE_FOUR_(80)
#define TROUPE_SUMS_176 TROUPE_SUMS_168, TROUPE_FOUR_(84)
#define TROUPE_SUMS_184 TROUPE_SUMS_176, TROUPE_FOUR_(88)
#define TROUPE_SUMS_192 TROUPE_SUMS_184, TROUPE_FOUR_(92)
#define TROUPE_SUMS_200 TROUPE_SUMS_192, TROUPE_FOUR_(96)
#define TROUPE_SUMS_208 TROUPE_SUMS_200, TROUPE_FOUR_(100)
#define TROUPE_SUMS_216 TROUPE_SUMS_208, TROUPE_FOUR_(104)
#define TROUPE_SUMS_224 TROUPE_SUMS_216, TROUPE_FOUR_(108)
#define TROUPE_SUMS_232 TROUPE_SUMS_224, TROUPE_FOUR_(112)
#define TROUPE_SUMS_240 TROUPE_SUMS_232, TROUPE_FOUR_(116)
#define TROUPE_SUMS_248 TROUPE_SUMS_240, TROUPE_FOUR_(120)
#define TROUPE_SUMS_256 TROUPE_SUMS_248, TROUPE_FOUR_(124)

// `i0` to `i6` number the operands that follow the sums.
#define TROUPE_WGMMA_(N, i0, i1, i2, i3, i4, i5, i6)                                               \
  template <>                                                                                      \
  struct instruction<N> {                                                                          \
    template <int TransposeA, int TransposeB>                                                      \
    static __device__ __forceinline__ void run(float* sums, std::uint64_t a, std::uint64_t b,      \
                                               int add) {                                          \
      asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #i2 ", 0;\n"                           \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 "                     \
                   "{" TROUPE_NAMES_##N "}, %" #i0 ", %" #i1 ", "                                  \
                   "add, 1, 1, %" #i3 ", %" #i4 ";\n}"                                             \
                   : TROUPE_SUMS_##N                                                               \
                   : "l"(a), "l"(b), "r"(add), "n"(TransposeA), "n"(TransposeB));                  \
    }                                                                                              \
    template <int TransposeB>                                                                      \
    static __device__ __forceinline__ void run(float* sums, const std::uint32_t (&a)[4],           \
                                               std::uint64_t b, int add) {                         \
      asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #i5 ", 0;\n"                           \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 "                     \
                   "{" TROUPE_NAMES_##N "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, "            \
                   "%" #i4 ", add, 1, 1, %" #i6 ";\n}"                                             \
                   : TROUPE_SUMS_##N                                                               \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add),                 \
                     "n"(TransposeB));                                                             \
    }                                                                                              \
    static __device__ __forceinline__ void run_fp8(float* sums, std::uint64_t a, std::uint64_t b,  \
                                                   int add) {                                      \
      asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #i2 ", 0;\n"                           \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 "                     \
                   "{" TROUPE_NAMES_##N "}, %" #i0 ", %" #i1 ", add, 1, 1;\n}"                     \
                   : TROUPE_SUMS_##N                                                               \
                   : "l"(a), "l"(b), "r"(add));                                                    \
    }                                                                                              \
  };

TROUPE_WGMMA_(8, 4, 5, 6, 7, 8, 9, 10)
TROUPE_WGMMA_(16, 8, 9, 10, 11, 12, 13, 14)
TROUPE_WGMMA_(24, 12, 13, 14, 15, 16, 17, 18)
TROUPE_WGMMA_(32, 16, 17, 18, 19, 20, 21, 22)
TROUPE_WGMMA_(40, 20, 21, 22, 23, 24, 25, 26)
TROUPE_WGMMA_(48, 24, 25, 26, 27, 28, 29, 30)
TROUPE_WGMMA_(56, 28, 29, 30, 31, 32, 33, 34)
TROUPE_WGMMA_(64, 32, 33, 34, 35, 36, 37, 38)
TROUPE_WGMMA_(72, 36, 37, 38, 39, 40, 41, 42)
TROUPE_WGMMA_(80, 40, 41, 42, 43, 44, 45, 46)
TROUPE_WGMMA_(88, 44, 45, 46, 47, 48, 49, 50)
TROUPE_WGMMA_(96, 48, 49, 50, 51, 52, 53, 54)
TROUPE_WGMMA_(104, 52, 53, 54, 55, 56, 57, 58)
TROUPE_WGMMA_(112, 56, 57, 58, 59, 60, 61, 62)
TROUPE_WGMMA_(120, 60, 61, 62, 63, 64, 65, 66)
TROUPE_WGMMA_(128, 64, 65, 66, 67, 68, 69, 70)
TROUPE_WGMMA_(136, 68, 69, 70, 71, 72, 73, 74)
TROUPE_WGMMA_(144, 72, 73, 74, 75, 76, 77, 78)
TROUPE_WGMMA_(152, 76, 77, 78, 79, 80, 81, 82)
TROUPE_WGMMA_(160, 80, 81, 82, 83, 84, 85, 86)
TROUPE_WGMMA_(168, 84, 85, 86, 87, 88, 89, 90)
TROUPE_WGMMA_(176, 88, 89, 90, 91, 92, 93, 94)
TROUPE_WGMMA_(184, 92, 93, 94, 95, 96, 97, 98)
TROUPE_WGMMA_(192, 96, 97, 98, 99, 100, 101, 102)
TROUPE_WGMMA_(200, 100, 101, 102, 103, 104, 105, 106)
TROUPE_WGMMA_(208, 104, 105, 106, 107, 108, 109, 110)
TROUPE_WGMMA_(216, 108, 109, 110, 111, 112, 113, 114)
TROUPE_WGMMA_(224, 112, 113, 114, 115, 116, 117, 118)
TROUPE_WGMMA_(232, 116, 117, 118, 119, 120, 121, 122)
TROUPE_WGMMA_(240, 120, 121, 122, 123, 124, 125, 126)
TROUPE_WGMMA_(248, 124, 125, 126, 127, 128, 129, 130)
TROUPE_WGMMA_(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace troupe::kernels::cuda::hopper::detail
