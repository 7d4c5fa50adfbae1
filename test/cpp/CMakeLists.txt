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
# Cases ask for more threads than there may be CPUs.
set_tests_properties(conformance PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

# For emulators. The archive is named as a file, since its target would bring the shared OpenMP.
add_executable(conformance_static EXCLUDE_FROM_ALL)
target_link_libraries(conformance_static PRIVATE
  woq_conformance_main woq_test_support $<TARGET_FILE:woq_core>)
target_link_options(conformance_static PRIVATE -static -fopenmp)
add_dependencies(conformance_static woq_core)
