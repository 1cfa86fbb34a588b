# What every back end and the engine share: tensors, ops and the device interface.
fitd_library(kernels .)
target_link_libraries(kernels PUBLIC common)

foreach(back_end cpu check cuda)
  file(GLOB present CONFIGURE_DEPENDS ${back_end}/CMakeLists.txt)
  if(present)
    add_subdirectory(${back_end})
  endif()
endforeach()
