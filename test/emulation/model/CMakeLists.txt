include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -march=native)
check_cxx_source_compiles("int main() { return __AVX2__; }" WOQ_HOST_HAS_AVX2)
if(NOT WOQ_HOST_HAS_AVX2)
  message(WARNING "The software model needs a host with AVX2, so its tests will NOT RUN")
  return()
endif()

# AddressSanitizer, unless the whole build has a sanitizer of its own.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  set(sanitizer -fsanitize=address -fno-sanitize-address-use-after-scope)
endif()

# The library's generated units with the model's vocabulary. They come before woq_core when a program
# is linked, and so take the place of the archive's own.
file(GLOB vocabulary CONFIGURE_DEPENDS vocabulary/*.h)
set(units "")
foreach(source IN LISTS WOQ_GENERATED_SOURCES)
  cmake_path(GET source FILENAME name)
  if(name MATCHES "^(avx|amx|portable)")
    add_custom_command(OUTPUT ${name} DEPENDS ${source} ${vocabulary} __init__.py
      COMMAND ${Python_EXECUTABLE} -B -m model ${source} ${CMAKE_CURRENT_BINARY_DIR}/${name}
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/.. VERBATIM)
    list(APPEND units ${CMAKE_CURRENT_BINARY_DIR}/${name})
  endif()
endforeach()

add_library(woq_model OBJECT ${units} machine.cpp cpu_features.cpp)
target_include_directories(woq_model PUBLIC ..)
target_link_libraries(woq_model PUBLIC woq_test_headers)
target_link_options(woq_model PUBLIC ${sanitizer})
set_source_files_properties(machine.cpp PROPERTIES COMPILE_OPTIONS "-O3;-mavx2;-mfma")
set_source_files_properties(${units} PROPERTIES COMPILE_OPTIONS
  "-Og;-mavx2;-mfma;-mf16c;${sanitizer};-Wno-psabi;-Wno-unused-function;-Wno-unused-const-variable")

add_executable(model_conformance)
target_link_libraries(model_conformance PRIVATE
  woq_model woq_conformance_main woq_test_support woq_core)
add_test(NAME model_conformance COMMAND model_conformance --cases 6000 --size 100000)

add_executable(model_tests faults_test.cpp traffic_test.cpp)
target_compile_options(model_tests PRIVATE -O1)
target_link_libraries(model_tests PRIVATE woq_model woq_test_suites woq_test_support woq_core)
# The model's own tests, and the suites that have a case for each instruction set or engine.
add_test(NAME model_suites COMMAND model_tests --gtest_brief=1 --gtest_filter=Model*:*/*)

set_tests_properties(model_conformance model_suites PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
