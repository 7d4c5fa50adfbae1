# The operator library. It uses only LibTorch's stable ABI, so it loads into later releases too.
set(WOQ_TORCH_DIR "" CACHE PATH "The torch package's folder; by default, Python_EXECUTABLE's")
set(torch_dir "${WOQ_TORCH_DIR}")
if(NOT torch_dir)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "WOQ_BUILD_TORCH needs torch in ${Python_EXECUTABLE}, or WOQ_TORCH_DIR")
endif()
if(NOT "gomp" IN_LIST OpenMP_CXX_LIB_NAMES)
  message(WARNING "torch uses GNU OpenMP and this compiler does not: the two thread pools will "
                  "compete for the cores. Build the operators with GCC.")
endif()

add_library(woqgemm_ops MODULE
  arguments.cpp attention.cpp experts.cpp operators.cpp placement.cpp program.cpp tuner.cpp)
target_include_directories(woqgemm_ops SYSTEM PRIVATE "${torch_dir}/include")
target_compile_definitions(woqgemm_ops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(woqgemm_ops PRIVATE woq_program woq_core "${torch_dir}/lib/libtorch_cpu.so")
# Generated kernels find the runtime by this library's name and this symbol.
target_link_options(woqgemm_ops PRIVATE "LINKER:-soname,libwoqgemm_ops.so"
                                        "LINKER:--undefined=woq_runtime")
# No run path: torch is imported first, so its LibTorch and its libgomp are the ones that are found.
set_target_properties(woqgemm_ops PROPERTIES SKIP_BUILD_RPATH ON)

# What the Python package holds: built files first, then those that a checkout has elsewhere.
install(TARGETS woqgemm_ops woq_core
        LIBRARY DESTINATION woqgemm COMPONENT python EXCLUDE_FROM_ALL
        ARCHIVE DESTINATION woqgemm COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/templates" "${PROJECT_SOURCE_DIR}/csrc/include"
        DESTINATION woqgemm COMPONENT python_data EXCLUDE_FROM_ALL)
