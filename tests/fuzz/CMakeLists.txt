# One program holds every target. In ./run fuzz's build libFuzzer drives it. In any other it only
# replays the files that it is given.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(fuzz ${sources} ${PROJECT_SOURCE_DIR}/server/services/tensors.c
  ${PROJECT_SOURCE_DIR}/server/services/inference_tensors.c)
target_link_libraries(fuzz PRIVATE engine rpc)
set_target_properties(fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/unit)
if(FITD_SANITIZE MATCHES fuzzer)
  target_compile_definitions(fuzz PRIVATE LIBFUZZER)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()

file(GLOB corpora CONFIGURE_DEPENDS corpus/*)
foreach(corpus ${corpora})
  cmake_path(GET corpus FILENAME target)
  add_test(NAME fuzz_${target} COMMAND fuzz --target=${target} ${corpus})
endforeach()
