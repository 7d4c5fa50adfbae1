# Refuses a compiler that would otherwise fail minutes into the build.
set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set(needs "woqgemm needs GCC 11 or later, or Clang 14 or later with libstdc++ 11 or later")
if((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR "The compiler is ${compiler}; ${needs}. CMAKE_CXX_COMPILER names another.")
endif()

include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[
  #include <charconv>
  int main(int, char** text) { double value; return !std::from_chars(*text, *text, value).ptr; }
]] WOQ_HAS_FROM_CHARS)
if(NOT WOQ_HAS_FROM_CHARS)
  unset(WOQ_HAS_FROM_CHARS CACHE)
  message(FATAL_ERROR "The C++ library of ${compiler} has no std::from_chars for double; ${needs}.")
endif()
