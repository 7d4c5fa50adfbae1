cmake_minimum_required(VERSION 3.21)
project(woqgemm VERSION 0.1.0 DESCRIPTION "Weight-only-quantized GEMM for CPUs" LANGUAGES CXX)

option(WOQ_BUILD_TORCH "Build the PyTorch operators" OFF)
option(WOQ_BUILD_TESTS "Build the C++ tests" OFF)
option(WOQ_BUILD_BENCHMARKS "Build the C++ microbenchmarks" OFF)
set(WOQ_LAST_ISA amx CACHE STRING "Leave out the engines of later instruction sets")

if(NOT PROJECT_IS_TOP_LEVEL)
  # These follow the parent's flags, in this folder alone. Unoptimized kernels are of no use even
  # in a debug build, and fast math would break their guards against NaN and overflow.
  add_compile_options(-O2 -fno-fast-math)
elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# The kernels unroll for themselves; -O3 would only make them bigger and slower to build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options(-Wall -Wextra -ffp-contract=off)
# Clang warns of an `omp simd` loop that it leaves scalar, which costs only time.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)

include(cmake/check_compiler.cmake)
include(GNUInstallDirs)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/generate_kernels.cmake)
include(cmake/nlohmann_json.cmake)

woq_generate_kernels(${PROJECT_BINARY_DIR}/generated WOQ_GENERATED_SOURCES
  --last-isa ${WOQ_LAST_ISA})
file(GLOB WOQ_SOURCES CONFIGURE_DEPENDS
  csrc/base/*.cpp csrc/plan/*.cpp csrc/host/*.cpp csrc/weight/*.cpp csrc/runtime/*.cpp)

# The whole library with its internal headers, for the operators, tests and AOTInductor packages.
add_library(woq_core STATIC ${WOQ_SOURCES} ${WOQ_GENERATED_SOURCES})
target_include_directories(woq_core PUBLIC
  csrc/include csrc templates ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(woq_core PUBLIC OpenMP::OpenMP_CXX)
target_include_directories(woq_core SYSTEM PUBLIC ${WOQ_JSON_INCLUDE_DIR})
woq_usual_group_sizes(group_sizes)
set_source_files_properties(csrc/weight/quantize.cpp PROPERTIES
  COMPILE_DEFINITIONS WOQ_USUAL_GROUP_SIZES=${group_sizes})

add_subdirectory(csrc/program EXCLUDE_FROM_ALL)
include(cmake/package.cmake)
if(WOQ_BUILD_TORCH)
  add_subdirectory(csrc/torch)
  add_subdirectory(benchmarks/probes)
endif()
if(WOQ_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test/cpp)
endif()
if(WOQ_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
