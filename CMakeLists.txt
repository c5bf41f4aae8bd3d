cmake_minimum_required(VERSION 3.24)
project(transformer_engine_rocm VERSION 0.1.0 LANGUAGES CXX)

option(USE_FUSED_ATTN_AOTRITON "Build the aotriton backend" ON)
option(USE_FUSED_ATTN_CK "Build the ck-v2 and ck-v3 backends" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_subdirectory(common)
if(USE_FUSED_ATTN_AOTRITON)
  add_subdirectory(aotriton)
endif()
if(USE_FUSED_ATTN_CK)
  add_subdirectory(ck_backend)
endif()
