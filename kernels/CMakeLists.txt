if(TROUPE_HAS_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu)
  file(GLOB hopper_sources CONFIGURE_DEPENDS cuda/hopper/*.cu cuda/*/*_hopper.cu)
  list(REMOVE_ITEM cuda_sources ${hopper_sources})
else()
  set(cuda_sources without_cuda.cpp)
endif()
troupe_add_module(kernels SOURCES backend.cpp packing.cpp cpu/*.cpp ${cuda_sources}
                  PUBLIC troupe::messages PRIVATE Threads::Threads)
# The vector helpers are always inlined, so the calling convention that -Wpsabi warns of is unused.
target_compile_options(troupe_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O3;-ffp-contract=fast;-fno-math-errno;-Wno-psabi>")

if(TROUPE_HAS_CUDA)
  target_link_libraries(troupe_kernels PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  get_target_property(blas_library CUDA::cublasLt IMPORTED_LOCATION)
  cmake_path(GET blas_library PARENT_PATH blas_folder)
  set_source_files_properties(cuda/linear/blas.cpp PROPERTIES
    COMPILE_DEFINITIONS TROUPE_CUDA_LIBRARY_DIR="${blas_folder}")

  # wgmma exists on sm_90a alone, so these files are built for that target only.
  add_library(troupe_hopper_kernels OBJECT ${hopper_sources})
  set_target_properties(troupe_hopper_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(troupe_hopper_kernels PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(troupe_hopper_kernels PRIVATE troupe::messages)
  troupe_expose_folder(troupe_hopper_kernels PRIVATE)
  target_sources(troupe_kernels PRIVATE $<TARGET_OBJECTS:troupe_hopper_kernels>)
endif()
