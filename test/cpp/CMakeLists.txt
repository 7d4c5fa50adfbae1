# The objects here see the library's headers, and each executable chooses what it links: woq_core,
# or another build of the same sources.
add_library(woq_test_headers INTERFACE)
target_include_directories(woq_test_headers INTERFACE
  . $<TARGET_PROPERTY:woq_core,INTERFACE_INCLUDE_DIRECTORIES>)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(woq_test_support OBJECT ${support_sources})
target_link_libraries(woq_test_support PUBLIC woq_test_headers)

add_library(woq_conformance_main OBJECT conformance.cpp)
target_link_libraries(woq_conformance_main PUBLIC woq_test_headers)

add_executable(conformance)
target_link_libraries(conformance PRIVATE woq_conformance_main woq_test_support woq_core)
add_test(NAME conformance COMMAND conformance --cases 5000)

# For emulators. The archive is named as a file, since its target would bring the shared OpenMP.
add_executable(conformance_static EXCLUDE_FROM_ALL)
target_link_libraries(conformance_static PRIVATE
  woq_conformance_main woq_test_support $<TARGET_FILE:woq_core>)
target_link_options(conformance_static PRIVATE -static -fopenmp)
add_dependencies(conformance_static woq_core)

add_library(woq_fuzz_entry OBJECT fuzz.cpp)
target_link_libraries(woq_fuzz_entry PUBLIC woq_test_headers)
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzz)
  target_link_libraries(fuzz PRIVATE woq_fuzz_entry woq_test_support woq_core)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()

if(CMAKE_CROSSCOMPILING)
  return()
endif()

find_package(GTest REQUIRED)
add_library(woq_test_suites OBJECT suite.cpp bf16_test.cpp cases_test.cpp
  errors_test.cpp micro_kernel_test.cpp
  numerics_test.cpp packing_test.cpp planner_test.cpp process_test.cpp quantize_test.cpp
  stream_test.cpp topology_test.cpp tuning_test.cpp)
target_compile_options(woq_test_suites PRIVATE -O1)
target_compile_definitions(woq_test_suites PRIVATE
  WOQ_GOLDEN_DIR="${CMAKE_CURRENT_SOURCE_DIR}/golden")
target_link_libraries(woq_test_suites PUBLIC woq_test_headers GTest::gtest_main OpenMP::OpenMP_CXX)

add_executable(woq_tests program_test.cpp)
target_link_libraries(woq_tests PRIVATE woq_test_suites woq_test_support woq_program woq_core)
add_test(NAME suites COMMAND woq_tests --gtest_brief=1)

# Debian's CMake package for oneDNN needs OpenCL's headers, which the GEMM does not.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h)
find_library(DNNL_LIBRARY dnnl)
if(DNNL_INCLUDE_DIR AND DNNL_LIBRARY)
  target_sources(woq_tests PRIVATE onednn_test.cpp)
  target_include_directories(woq_tests SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_link_libraries(woq_tests PRIVATE ${DNNL_LIBRARY})
else()
  message(WARNING "oneDNN was not found, so the C++ tests will not compare with it")
endif()

# The tests ask for more threads than there may be CPUs.
set_tests_properties(conformance suites PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND WOQ_LAST_ISA STREQUAL "amx")
  add_subdirectory(../emulation/model model)
endif()

include(embedding.cmake)
add_test(NAME installed_package COMMAND ${CMAKE_COMMAND}
  -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
  -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/installed -DCXX=${CMAKE_CXX_COMPILER}
  -DNM=${CMAKE_NM} -DREADELF=${CMAKE_READELF} -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
