cmake_minimum_required(VERSION 3.25)
project(fitd VERSION 0.1.0 LANGUAGES C)

set(FITD_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g") # Assertions stay on: they guard invariants, not input.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(_GNU_SOURCE FITD_VERSION="${PROJECT_VERSION}")
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Werror;-Wshadow>")
if(FITD_SANITIZE)
  set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O1 -g")
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${FITD_SANITIZE}>"
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${FITD_SANITIZE})
endif()

# Where ccache is installed, all checkouts share their object files.
find_program(CCACHE ccache)
if(CCACHE)
  foreach(language C CXX CUDA)
    set(CMAKE_${language}_COMPILER_LAUNCHER
      env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
  endforeach()
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
include(cmake/targets.cmake)
enable_testing()

# A directory links only to those before it: server -> engine -> kernels -> common.
foreach(directory common api kernels engine server clients tests)
  file(GLOB present CONFIGURE_DEPENDS ${directory}/CMakeLists.txt)
  if(present)
    add_subdirectory(${directory})
  endif()
endforeach()

# What a package holds. Some of it needs Open MPI or a CUDA toolkit.
add_custom_target(programs)
foreach(target fitd fitctl fitd-worker fitd_cuda)
  if(TARGET ${target})
    add_dependencies(programs ${target})
  endif()
endforeach()
