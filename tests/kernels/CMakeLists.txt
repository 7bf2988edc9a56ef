# The plain references and the device harness, which the benchmarks use too.
troupe_add_module(kernel_harness SOURCES harness/*.cpp reference/*.cpp
                  PUBLIC troupe::kernels Threads::Threads)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
foreach(test IN LISTS tests)
  cmake_path(GET test STEM name)
  string(REGEX REPLACE "_test$" "" name ${name})
  troupe_add_test(${name}_kernels SOURCES ${test} LIBRARIES troupe::kernel_harness)
endforeach()

# A kernel for Ampere alone, as in a package that was built on one and is run on a later GPU.
if(TROUPE_HAS_CUDA)
  troupe_add_test(launch_kernels SOURCES launch_test.cu LIBRARIES troupe::kernel_harness)
  set_target_properties(launch_kernels_test PROPERTIES CUDA_ARCHITECTURES 80)
endif()
