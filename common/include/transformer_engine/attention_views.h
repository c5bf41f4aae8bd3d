/* The views of tensors that attention.h builds its problem from. Kernels take them as they are. */
#ifndef TRANSFORMER_ENGINE_ATTENTION_VIEWS_H_
#define TRANSFORMER_ENGINE_ATTENTION_VIEWS_H_

#include <stdbool.h>
#include <stdint.h>

#include "transformer_engine.h"

/* A [batch, head, row, channel] tensor with adjacent channels, or a [batch, head, row] one.
 * Strides count elements and are not negative. A packed side has no batch stride. */
typedef struct NVTEAttnRows {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
} NVTEAttnRows;

/* A [batch, head, query, key] tensor. An axis of size 1 broadcasts, whatever its stride. A dense
 * side is indexed by tensor row; a packed one by position in the sequence, up to max_length. */
typedef struct NVTEAttnPairs {
  void* data;
  int64_t shape[4];
  int64_t stride[4];
} NVTEAttnPairs;

enum { NVTE_ATTN_TILE_SIZE = 128, NVTE_ATTN_TILE_HIDDEN = -1, NVTE_ATTN_TILE_SHOWN = -2 };

/* A mask in square tiles, indexed as NVTEAttnPairs is. A tile is hidden, shown, or has the number
 * of its pattern. Bit b of a pattern's word [w][i] hides the tile's key 32 w + b from its query i.
 * Bits past the last query or key mean nothing. */
typedef struct NVTEAttnTiledMask {
  NVTEAttnPairs tiles;      /* int32 [batch, head, query tile, key tile] */
  const uint32_t* patterns; /* [pattern_count, 4, 128], contiguous and aligned to 16 bytes */
  int64_t pattern_count;
} NVTEAttnTiledMask;

/* Where the query or the key sequences lie. A dense side has `rows` rows for each batch entry, all
 * of them tokens unless either cu_seqlens (padding on the right) or padding_mask says otherwise.
 * A packed side has `rows` rows in all: sequence n starts at cu_seqlens_padded[n], or at
 * cu_seqlens[n] without it. */
typedef struct NVTEAttnSequences {
  int64_t rows;
  bool packed;
  int64_t max_length;               /* Packed only: no sequence is longer. */
  const int32_t* cu_seqlens;        /* [batch + 1] cumulative lengths */
  const int32_t* cu_seqlens_padded; /* [batch + 1], packed only */
  const uint8_t* padding_mask;      /* [batch, rows], dense only; nonzero hides the token */
  int64_t padding_mask_batch_stride;
} NVTEAttnSequences;

/* A paged KV cache. k and v are then [count, head, size, channel], and their batch strides step
 * from page to page. The keys are still a dense side: row j of batch entry n is row j % size of
 * page table[n][j / size]. An entry must name a page if a query sees any of its rows. */
typedef struct NVTEAttnPages {
  const int32_t* table; /* [batch, ceil(keys.rows / size)]; null if the keys are not paged */
  int64_t table_batch_stride;
  int64_t count, size;
} NVTEAttnPages;

/* How a GPU reads kNVTEFloat8E4M3 and kNVTEFloat8E5M2. */
typedef enum NVTEAttnFp8Family {
  NVTE_ATTN_FP8_NONE = 0,
  NVTE_ATTN_FP8_OCP = 1, /* e4m3fn and e5m2: Hopper and gfx950 */
  NVTE_ATTN_FP8_FNUZ = 2 /* e4m3fnuz and e5m2fnuz: gfx942 */
} NVTEAttnFp8Family;

/* An fp32 [batch, head] tensor, for packed sequences too. An FP8 element stands for its own value
 * times that of its sequence and head. Strides count elements, and may be 0 in an input. */
typedef struct NVTEAttnDescale {
  float* data;
  int64_t batch_stride, head_stride;
} NVTEAttnDescale;

/* With a family, q, k, v and d_out hold FP8. The problem's dtype, which must then have 16 bits, is
 * that of out and of the gradients. The family must be the device's, if that has one. */
typedef struct NVTEAttnFp8 {
  NVTEAttnFp8Family family;
  NVTEDType qkv_dtype;
  NVTEDType d_out_dtype; /* In a backward, and in a forward that needs one. */
  NVTEAttnDescale q, k, v, d_out;
} NVTEAttnFp8;

#endif /* TRANSFORMER_ENGINE_ATTENTION_VIEWS_H_ */
