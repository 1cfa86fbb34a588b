# The CUDA back end's own sources, built for the CPU against a stand-in. See docs/gpu.md.
if(NOT TARGET cuda_sources)
  file(REMOVE ${PROJECT_BINARY_DIR}/unit/libfitd_cuda_sim.so) # An earlier build's would be stale.
  add_test(NAME cuda_sim_needs_a_cuda_toolkit COMMAND sh -c "exit 77")
  set_tests_properties(cuda_sim_needs_a_cuda_toolkit PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()
enable_language(CXX)

file(GLOB stand_in CONFIGURE_DEPENDS sim/*.cpp)
add_library(fitd_cuda_sim MODULE ${stand_in})
target_link_libraries(fitd_cuda_sim PRIVATE cuda_sources ${CMAKE_DL_LIBS})
get_target_property(kernels cuda_sources INTERFACE_SOURCES)
list(FILTER kernels INCLUDE REGEX "\\.cu$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

target_include_directories(fitd_cuda_sim BEFORE PRIVATE include)
target_compile_definitions(fitd_cuda_sim PRIVATE
  CUDNN_LIBRARY="${CUDNN_LIBRARY}" CARDS_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/cards")
if(NCCL_INCLUDE_DIR) # The module is its own NCCL.
  target_compile_definitions(fitd_cuda_sim PRIVATE NCCL_LIBRARY="$<TARGET_FILE:fitd_cuda_sim>")
endif()
# -O1 builds in half the time. Fibers jump between stacks, which a shadow stack would not follow.
target_compile_options(fitd_cuda_sim PRIVATE -O1 -g1 -fno-strict-aliasing -fcf-protection=none
  -Wno-shadow -Wno-unknown-pragmas -Wno-missing-field-initializers --param=asan-use-after-return=0)
target_link_options(fitd_cuda_sim PRIVATE LINKER:--no-undefined)
set_target_properties(fitd_cuda_sim PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden
  CXX_SCAN_FOR_MODULES OFF LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/unit)

fitd_unit_tests(kernels_cuda kernels_check reference)
add_dependencies(test_cuda_ops fitd_cuda_sim)
target_compile_definitions(test_cuda_ops PRIVATE MODULE_PATH="$<TARGET_FILE:fitd_cuda_sim>")
add_test(NAME test_cuda_ops_reverse_a100 COMMAND test_cuda_ops)
set_tests_properties(test_cuda_ops_reverse_a100 PROPERTIES
  ENVIRONMENT "CUDA_SIM_ORDER=reverse;CUDA_SIM_CARD=a100")
