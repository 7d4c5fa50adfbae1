# Renders the templates at configure time, and again whenever one of them changes.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# What the generator's sources.cmake calls for each file, with the flags of its instruction set.
macro(woq_add_generated name)
  list(APPEND sources ${directory}/${name})
  # A rendered unit holds whole headers, of which it uses a part.
  set(options ${ARGN} "$<$<CXX_COMPILER_ID:Clang>:-Wno-unused-function$<SEMICOLON>-Wno-unused-const-variable>")
  set_source_files_properties(${directory}/${name} PROPERTIES COMPILE_OPTIONS "${options}")
endmacro()

# Writes the kernels to `directory` and their paths to `result`. More arguments go to the generator.
function(woq_generate_kernels directory result)
  file(GLOB_RECURSE inputs CONFIGURE_DEPENDS
    ${PROJECT_SOURCE_DIR}/templates/* ${PROJECT_SOURCE_DIR}/python/woqgemm/codegen/*.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${inputs})
  set(arguments ${directory} ${ARGN})
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND arguments --x86)
  endif()
  # Run as a package of its own, since importing woqgemm needs the library that this builds.
  execute_process(COMMAND ${Python_EXECUTABLE} -B -m codegen ${arguments}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/python/woqgemm
    RESULT_VARIABLE status ERROR_VARIABLE error)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "The kernel generator, which needs Jinja2 in ${Python_EXECUTABLE}, failed:\n${error}")
  endif()
  set(sources "")
  include(${directory}/sources.cmake)
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Sets `result` to the group size that each format is quantized with by default, between commas.
function(woq_usual_group_sizes result)
  execute_process(COMMAND ${Python_EXECUTABLE} -B -c
    "from codegen.formats import FORMATS; print(*(f.usual_group_size for f in FORMATS.values()), sep=',')"
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/python/woqgemm
    OUTPUT_VARIABLE sizes OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${sizes} PARENT_SCOPE)
endfunction()
