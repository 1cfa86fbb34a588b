fitd_unit_tests(kernels_cpu kernels_check reference)

# oneDNN takes one instruction set for the life of a process.
foreach(isa baseline avx2)
  add_test(NAME test_cpu_ops_${isa} COMMAND test_cpu_ops ${isa})
  set_tests_properties(test_cpu_ops_${isa} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

add_test(NAME test_cpu_ops_with_thread_limit COMMAND test_cpu_ops)
set_tests_properties(test_cpu_ops_with_thread_limit PROPERTIES
  ENVIRONMENT "OMP_THREAD_LIMIT=2;OMP_DYNAMIC=true;OMP_NUM_THREADS=1;OMP_MAX_ACTIVE_LEVELS=0")
set_property(TEST test_cpu_ops_with_thread_limit APPEND PROPERTY
  ENVIRONMENT CMOCKA_TEST_FILTER=five_threads)

# The tests use more threads than a small machine has cores, where spinning wastes whole time slices.
set_property(TEST test_cpu_ops test_cpu_ops_baseline test_cpu_ops_avx2
  test_cpu_ops_with_thread_limit APPEND PROPERTY ENVIRONMENT OMP_WAIT_POLICY=passive)
