# The shared and the static library that other programs link, and what is installed with them.
# Of csrc/program they take the entry points, and the element-wise kernels that an epilogue runs.
add_library(woq_entries OBJECT
  csrc/program/c_interface.cpp csrc/program/epilogue.cpp csrc/program/stages.cpp)
target_link_libraries(woq_entries PRIVATE woq_core)
get_target_property(objects woq_program SOURCES)
list(FILTER objects INCLUDE REGEX TARGET_OBJECTS)
list(APPEND objects $<TARGET_OBJECTS:woq_core> $<TARGET_OBJECTS:woq_entries>)

# What a program must link beside the archive. They are names and not CMake's OpenMP target, so that
# they also serve pkg-config, and a project that has only C.
set(runtimes "")
foreach(library IN LISTS OpenMP_CXX_LIBRARIES)
  cmake_path(GET library PARENT_PATH folder)
  if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    list(APPEND runtimes -L${folder})
  endif()
endforeach()
set(names ${OpenMP_CXX_LIB_NAMES} ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(REMOVE_ITEM names c gcc gcc_s)  # every compiler driver adds its own
list(TRANSFORM names PREPEND -l REGEX "^[^/]")
list(APPEND runtimes ${names})

add_library(woqgemm SHARED ${objects})
target_link_libraries(woqgemm PRIVATE OpenMP::OpenMP_CXX)
target_link_options(woqgemm PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(woqgemm PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

add_library(woqgemm_static STATIC ${objects})
target_link_libraries(woqgemm_static INTERFACE ${runtimes})
set_target_properties(woqgemm_static PROPERTIES OUTPUT_NAME woqgemm)

foreach(target woqgemm woqgemm_static)
  add_library(woqgemm::${target} ALIAS ${target})
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_features(${target} PUBLIC cxx_std_17)
endforeach()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(woqgemmConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
set(WOQ_PACKAGE_DIR ${CMAKE_INSTALL_LIBDIR}/cmake/woqgemm)
install(TARGETS woqgemm woqgemm_static EXPORT woqgemm LIBRARY COMPONENT cpp ARCHIVE COMPONENT cpp)
install(DIRECTORY csrc/include/woq TYPE INCLUDE COMPONENT cpp)
install(EXPORT woqgemm NAMESPACE woqgemm:: FILE woqgemmConfig.cmake
  DESTINATION ${WOQ_PACKAGE_DIR} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/woqgemmConfigVersion.cmake
  DESTINATION ${WOQ_PACKAGE_DIR} COMPONENT cpp)

# Its paths are relative to the file, so the prefix can be chosen when installing, or moved later.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN runtimes " " runtimes)
configure_file(cmake/woqgemm.pc.in woqgemm.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/woqgemm.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT cpp)
