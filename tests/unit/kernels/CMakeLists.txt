fitd_unit_tests(kernels_cpu kernels_check reference)

# oneDNN takes one instruction set for the life of a process.
foreach(isa baseline avx2)
  add_test(NAME test_cpu_ops_${isa} COMMAND test_cpu_ops ${isa})
  set_tests_properties(test_cpu_ops_${isa} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
