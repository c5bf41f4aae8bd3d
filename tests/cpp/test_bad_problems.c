/* Bad input as a C program can give it. This also proves that the headers are C. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <transformer_engine/attention.h>

enum { BATCH = 2, HEADS = 4, ROWS = 3, DIM = 8, ELEMENTS = BATCH * HEADS * ROWS * DIM };

static float input[ELEMENTS], output[ELEMENTS], lse[BATCH * HEADS * ROWS];
static const int32_t cu_seqlens[] = {0, 1, 3};
static const int64_t rng_state[] = {1, 0};
static uint8_t bytes[ELEMENTS];
static char failure[1024];

static NVTEAttnProblem good_problem(void) {
  NVTEAttnProblem p;
  nvte_attn_problem_init(&p, sizeof p);
  p.batch = BATCH;
  p.heads = p.kv_heads = HEADS;
  p.head_dim_qk = p.head_dim_v = DIM;
  p.queries.rows = p.keys.rows = ROWS;
  p.q = p.k = p.v = p.out = p.d_out = (NVTEAttnRows){input, HEADS * ROWS * DIM, ROWS * DIM, DIM};
  p.out.data = output;
  p.lse = (NVTEAttnRows){lse, HEADS * ROWS, ROWS, 1};
  return p;
}

static void add_tiled_mask(NVTEAttnProblem* p) {
  static int32_t first_pattern = 0;
  p->tiled_mask.tiles = (NVTEAttnPairs){&first_pattern, {1, 1, 1, 1}, {0, 0, 0, 0}};
}

static void add_bias(NVTEAttnProblem* p) {
  p->bias_type = NVTE_POST_SCALE_BIAS;
  p->bias = (NVTEAttnPairs){input, {1, 1, ROWS, ROWS}, {0, 0, ROWS, 1}};
  p->d_bias = p->bias;
}

static void expect_refusal(NVTEAttnStatus status, const char* message) {
  const char* error = nvte_attn_last_error();
  if (failure[0] != '\0') return;
  if (status != NVTE_ATTN_BAD_ARGUMENT || !strstr(error, message) || !strstr(error, "expected")) {
    snprintf(failure, sizeof failure, "expected '%s'; got status %d, '%s'", message, status, error);
  }
}

#define REFUSES(pass, message, ...)                                                    \
  do {                                                                                 \
    NVTEAttnProblem p = good_problem();                                                \
    __VA_ARGS__;                                                                       \
    expect_refusal(nvte_attn_run(&p, NVTE_ATTN_##pass, NULL, 0, NULL, NULL), message); \
  } while (0)

static void check_scalars(void) {
  REFUSES(FORWARD, "struct_size is 0", memset(&p, 0, sizeof p));
  REFUSES(FORWARD, "struct_size is", p.struct_size += 8);
  REFUSES(FORWARD, "out_residual is set", p.out_residual = p.out);
  REFUSES(FORWARD, "pages.count is 0", p.pages.table = (const int32_t*)p.q.data);
  REFUSES(FORWARD, "pages.size is 0", p.pages.table = (const int32_t*)p.q.data; p.pages.count = 1);
  REFUSES(BACKWARD, "pages.table is set", p.pages.table = (const int32_t*)p.q.data);
  REFUSES(FORWARD, "device_type is 9", p.device_type = 9);
  REFUSES(FORWARD, "device_index of the CPU is 1", p.device_index = 1);
  REFUSES(FORWARD, "device_index is -1", p.device_type = NVTE_ATTN_GPU, p.device_index = -1);
  REFUSES(FORWARD, "cpu_threads is -2", p.cpu_threads = -2);
  REFUSES(FORWARD, "backends is 8", p.backends = 8);
  REFUSES(FORWARD, "dtype is 2", p.dtype = kNVTEInt32);
  REFUSES(FORWARD, "dtype is 99", p.dtype = 99);
  REFUSES(FORWARD, "bias_type is -1", p.bias_type = -1);
  REFUSES(FORWARD, "softmax_type is 77", p.softmax_type = 77);
  REFUSES(BACKWARD, "dropout_family is 50", p.dropout_family = 50);
  REFUSES(BACKWARD, "dropout_family is unknown", p.dropout = 0.5f, p.rng_state = rng_state);
  REFUSES(FORWARD, "scale is nan", p.scale = NAN);
  REFUSES(FORWARD, "softcap is -1", p.softcap = -1);
  REFUSES(FORWARD, "softcap is 1e-35", p.softcap = 1e-35f);
  REFUSES(FORWARD, "softcap is inf", p.softcap = INFINITY);
  REFUSES(FORWARD, "dropout is 1.5", p.dropout = 1.5f);
  REFUSES(FORWARD, "dropout is nan", p.dropout = NAN);
  REFUSES(FORWARD, "window_left is -2", p.window_left = -2);
}

static void check_sizes(void) {
  REFUSES(FORWARD, "batch is -1", p.batch = -1);
  REFUSES(FORWARD, "heads is 0", p.heads = 0);
  REFUSES(FORWARD, "kv_heads is 0", p.kv_heads = 0);
  REFUSES(FORWARD, "kv_heads is 3", p.kv_heads = 3);
  REFUSES(FORWARD, "batch * heads is", p.batch = 1 << 28);
  REFUSES(FORWARD, "head_dim_qk is 0", p.head_dim_qk = 0);
  REFUSES(FORWARD, "head_dim_v is 577", p.head_dim_v = 577);
  REFUSES(FORWARD, "keys.rows is", p.keys.rows = INT64_MAX);
  REFUSES(FORWARD, "batch * heads * keys.rows", p.batch = p.keys.rows = 1 << 26);
}

static void check_tensors(void) {
  REFUSES(FORWARD, "q is null", p.q.data = NULL);
  REFUSES(FORWARD, "lse is null", p.lse.data = NULL);
  REFUSES(BACKWARD, "d_out is null", p.d_out.data = NULL);
  REFUSES(FORWARD, "rng_state is null", p.dropout = 0.5f);
  REFUSES(FORWARD, "softmax_offset is null", p.softmax_type = NVTE_LEARNABLE_SOFTMAX);
  REFUSES(FORWARD, "aligned to 4 bytes", p.k.data = (char*)input + 2);
  REFUSES(FORWARD, "v has strides [96, 24, -8, 1]", p.v.row_stride = -8);
  REFUSES(FORWARD, "span at most", p.k.row_stride = INT64_MAX);
  REFUSES(FORWARD, "out has shape", p.out.head_stride = 0);
  REFUSES(FORWARD, "do not overlap", p.out.row_stride = DIM - 1);
  REFUSES(BACKWARD, "d_k has shape", p.d_k = p.out, p.d_k.batch_stride = 0);
  REFUSES(FORWARD, "bias is null", add_bias(&p), p.bias.data = NULL);
  REFUSES(FORWARD, "bias is set", add_bias(&p), p.bias_type = NVTE_NO_BIAS);
  REFUSES(FORWARD, "bias has shape [1, 2, 3, 3]", add_bias(&p), p.bias.shape[1] = 2);
  REFUSES(BACKWARD, "expected that of bias", add_bias(&p), p.d_bias.shape[2] = 1);
  REFUSES(BACKWARD, "do not overlap", add_bias(&p), p.d_bias.stride[3] = 0);
  REFUSES(FORWARD, "mask has shape [0, 0, 0, 0]", p.mask.data = bytes);
  REFUSES(FORWARD, "tiled_mask.tiles has shape [1, 1, 3, 1]", add_tiled_mask(&p),
          p.tiled_mask.tiles.shape[2] = 3);
  REFUSES(FORWARD, "tiled_mask.patterns is null", add_tiled_mask(&p),
          p.tiled_mask.pattern_count = 1);
  REFUSES(FORWARD, "mask is set", add_tiled_mask(&p), p.mask = p.tiled_mask.tiles);
  REFUSES(FORWARD, "alibi_slopes is set", p.alibi_slopes = input);
}

static void check_sequences(void) {
  REFUSES(FORWARD, "queries.cu_seqlens is null", p.queries.packed = true);
  REFUSES(FORWARD, "keys.cu_seqlens_padded is set", p.keys.cu_seqlens_padded = cu_seqlens);
  REFUSES(FORWARD, "both cu_seqlens and padding_mask", p.keys.cu_seqlens = cu_seqlens,
          p.keys.padding_mask = bytes);
  REFUSES(FORWARD, "keys.max_length is -1", p.keys.packed = true, p.keys.cu_seqlens = cu_seqlens,
          p.keys.max_length = -1);
}

static void make_fp8(NVTEAttnProblem* p) {
  const NVTEAttnDescale descale = {input, 0, 0};
  p->dtype = kNVTEBFloat16;
  p->fp8 = (NVTEAttnFp8){NVTE_ATTN_FP8_OCP, kNVTEFloat8E4M3, kNVTEFloat8E5M2, descale,
                         descale,           descale,         descale};
}

static void check_fp8(void) {
  REFUSES(FORWARD, "fp8.family is 3", make_fp8(&p), p.fp8.family = 3);
  REFUSES(FORWARD, "beside FP8", make_fp8(&p), p.dtype = kNVTEFloat32);
  REFUSES(FORWARD, "fp8.qkv_dtype is 0", make_fp8(&p), p.fp8.qkv_dtype = kNVTEByte);
  REFUSES(BACKWARD, "fp8.d_out_dtype is 6", make_fp8(&p), p.fp8.d_out_dtype = kNVTEBFloat16);
  REFUSES(FORWARD, "fp8.k is null", make_fp8(&p), p.fp8.k.data = NULL);
  REFUSES(BACKWARD, "fp8.d_out has strides", make_fp8(&p), p.fp8.d_out.head_stride = -1);
  REFUSES(FORWARD, "out_residual is set", make_fp8(&p), p.out_residual = p.out);

  NVTEAttnCast cast = {0};
  expect_refusal(nvte_attn_cast_to_fp8(NULL, NULL, 0, NULL, NULL), "cast is null");
  expect_refusal(nvte_attn_cast_to_fp8(&cast, NULL, 0, NULL, NULL), "struct_size is 0");
  cast.struct_size = sizeof cast;
  expect_refusal(nvte_attn_cast_to_fp8(&cast, NULL, 0, NULL, NULL), "family is NVTE_ATTN_FP8_NONE");
}

static void check_other_arguments(void) {
  NVTEAttnProblem p = good_problem();
  expect_refusal(nvte_attn_run(NULL, NVTE_ATTN_FORWARD, NULL, 0, NULL, NULL), "problem is null");
  expect_refusal(nvte_attn_select(&p, 2, NULL), "pass is 2");
  expect_refusal(nvte_attn_explain(&p, NVTE_ATTN_FORWARD, NULL, NULL), "verdicts or count is null");
  expect_refusal(nvte_attn_dropout_mask(&p, NULL, NULL), "keep is null");
  expect_refusal(nvte_attn_dropout_mask(&p, bytes, NULL), "rng_state is null");
  expect_refusal(nvte_attn_run(&p, NVTE_ATTN_FORWARD, (char*)input + 1, SIZE_MAX, NULL, NULL),
                 "workspace is at");
}

/* Null if all were refused. */
const char* first_bad_problem_not_refused(void) {
  check_scalars();
  check_sizes();
  check_tensors();
  check_sequences();
  check_fp8();
  check_other_arguments();
  return failure[0] == '\0' ? NULL : failure;
}
