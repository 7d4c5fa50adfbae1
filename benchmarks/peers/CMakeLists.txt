# A project of its own, since it needs the peers installed and nothing of woqgemm.
cmake_minimum_required(VERSION 3.21)
project(woqgemm_peers CXX)

function(add_peer name header)
  find_path(${name}_INCLUDE_DIR ${header} PATHS ${${name}_PREFIX}/include NO_DEFAULT_PATH)
  if(NOT ${name}_INCLUDE_DIR)
    message(WARNING "${header} is not under ${name}_PREFIX: the harness will name it as missing")
    return()
  endif()
  add_library(woq_peer_${name} MODULE ${name}.cpp)
  target_compile_features(woq_peer_${name} PRIVATE cxx_std_17)
  target_compile_options(woq_peer_${name} PRIVATE -Wall -Wextra -O1)
  target_include_directories(woq_peer_${name} SYSTEM PRIVATE ${${name}_INCLUDE_DIR})
  target_link_directories(woq_peer_${name} PRIVATE ${${name}_PREFIX}/lib)
  target_link_libraries(woq_peer_${name} PRIVATE ${ARGN})
endfunction()

add_peer(ggml ggml-cpu.h ggml-base ggml-cpu)
add_peer(onednn oneapi/dnnl/dnnl.hpp dnnl)
set(llama_PREFIX ${ggml_PREFIX})
set(oracle_PREFIX ${ggml_PREFIX})
add_peer(llama llama-cpp.h llama ggml-cpu)
add_peer(oracle llama-cpp.h llama)

# conda-forge's oneDNN may need a newer C++ library than the system's. The harness loads this link
# before anything else can bring in the older one.
if(EXISTS ${onednn_PREFIX}/lib/libstdc++.so.6)
  file(CREATE_LINK ${onednn_PREFIX}/lib/libstdc++.so.6 ${PROJECT_BINARY_DIR}/libstdc++.so.6 SYMBOLIC)
endif()
