target_sources(transformer_engine_rocm PRIVATE
  cuda_runtime.cpp gpu_runtime.cpp hip_runtime.cpp image_file.cpp shared_library.cpp)
