# Optional: without Xbyak, or off x86-64, the harness says that the machine's limits are unknown.
find_path(XBYAK_INCLUDE_DIR xbyak/xbyak.h)
if(NOT XBYAK_INCLUDE_DIR OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  message(STATUS "No Xbyak for this CPU: the probes of the machine's limits are left out")
  return()
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(woq_probes SHARED peak.cpp read.cpp)
target_include_directories(woq_probes SYSTEM PRIVATE ${XBYAK_INCLUDE_DIR})
target_compile_features(woq_probes PRIVATE cxx_std_17)
target_compile_options(woq_probes PRIVATE -Wall -Wextra -O1)  # the timed code is all emitted
target_link_libraries(woq_probes PRIVATE OpenMP::OpenMP_CXX)
set_target_properties(woq_probes PROPERTIES CXX_VISIBILITY_PRESET hidden
                                            VISIBILITY_INLINES_HIDDEN ON)

# Whatever builds the Python package's library builds this one too.
install(TARGETS woq_probes LIBRARY DESTINATION woqgemm COMPONENT python)
if(WOQ_BUILD_TORCH)
  cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL add_dependencies woqgemm_ops woq_probes)
endif()
