# The Hopper images. A call gets the first one with its features and heads at least as large.
# The shapes were chosen on an H200, with `python -m benchmarks.gpu`.
#
# add_image(kernel dtype features head_dim_qk head_dim_v consumers streamed_rows own_stages
#           streamed_stages)
add_image(prepare any Plain 0 0 1 1 1 1)
add_image(dropout_mask any Plain 0 0 1 1 1 1)
foreach(dtype bf16 fp16)
  add_image(forward ${dtype} Plain 64 64 3 128 2 4)
  foreach(features Alibi Softcap Dropout)
    add_image(forward ${dtype} ${features} 64 64 2 128 2 4)
  endforeach()
  foreach(features Plain Alibi Softcap Dropout)
    add_image(forward ${dtype} ${features} 128 128 2 128 1 2)
    add_image(backward ${dtype} ${features} 64 64 2 128 2 2)
    add_image(backward ${dtype} ${features} 128 128 2 64 2 2)
  endforeach()
  add_image(forward ${dtype} Plain 192 128 2 128 1 2)
  add_image(forward ${dtype} Plain 256 256 2 64 1 2)
  add_image(forward ${dtype} Softcap 256 256 2 64 1 2)
  # These two have the shapes of the backward images.
  add_image(query_passes ${dtype} Plain 64 64 2 128 1 1)
  add_image(query_passes ${dtype} Plain 128 128 2 64 1 1)
endforeach()
