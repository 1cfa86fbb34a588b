find_package(OpenMP REQUIRED COMPONENTS C)
find_package(dnnl 3 CONFIG REQUIRED)

fitd_library(kernels_cpu .)
target_link_libraries(kernels_cpu PUBLIC kernels PRIVATE DNNL::dnnl OpenMP::OpenMP_C m)

# vector/ is compiled once for each instruction set. The flags let selects, square roots and fused
# multiply-adds vectorize, and keep infinities, NaNs and the order of sums.
file(GLOB vector_sources CONFIGURE_DEPENDS vector/*.c)
function(vector_kernels isa)
  add_library(kernels_${isa} OBJECT ${vector_sources})
  target_link_libraries(kernels_${isa} PRIVATE kernels)
  target_compile_definitions(kernels_${isa} PRIVATE ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE
    -fopenmp-simd -fno-trapping-math -fno-math-errno -ffp-contract=fast ${ARGN})
  target_sources(kernels_cpu PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

vector_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  vector_kernels(avx2 -march=x86-64-v3)
  vector_kernels(avx512 -march=x86-64-v4 -mprefer-vector-width=512)
  # One build of these files is enough for clang-tidy and for editors.
  set_target_properties(kernels_avx2 kernels_avx512 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  if(FITD_SANITIZE MATCHES address)
    # ASan's stand-in stack frames are not aligned for 64-byte vectors.
    target_compile_options(kernels_avx512 PRIVATE --param=asan-use-after-return=0)
  endif()
endif()
