/* Tensor handles with Transformer Engine's C interface. A handle describes memory and never owns
 * it. On bad input these functions throw std::runtime_error, as Transformer Engine's do. */
#ifndef TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_
#define TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_

#include <stddef.h>

#define NVTE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum NVTEDType {
  kNVTEByte = 0,
  kNVTEInt16 = 1,
  kNVTEInt32 = 2,
  kNVTEInt64 = 3,
  kNVTEFloat32 = 4,
  kNVTEFloat16 = 5,
  kNVTEBFloat16 = 6,
  kNVTEFloat8E4M3 = 7,
  kNVTEFloat8E5M2 = 8,
  kNVTEFloat8E8M0 = 9,
  kNVTEFloat4E2M1 = 10
} NVTEDType;

/* The parts of a tensor. Attention reads only kNVTERowwiseData. */
typedef enum NVTETensorParam {
  kNVTERowwiseData = 0,
  kNVTEColumnwiseData = 1,
  kNVTEScale = 2,
  kNVTEAmax = 3,
  kNVTERowwiseScaleInv = 4,
  kNVTEColumnwiseScaleInv = 5,
  kNVTEColumnwiseAmax = 6
} NVTETensorParam;

typedef enum NVTEScalingMode { NVTE_DELAYED_TENSOR_SCALING = 0 } NVTEScalingMode;

enum { NVTE_MAX_DIMS = 15, NVTE_TENSOR_PACK_MAX_SIZE = 10 };

typedef struct NVTEShape {
  size_t data[NVTE_MAX_DIMS];
  size_t ndim;
} NVTEShape;

typedef struct NVTEBasicTensor {
  void* data_ptr;
  NVTEDType dtype;
  NVTEShape shape;
} NVTEBasicTensor;

typedef void* NVTETensor;

typedef struct NVTETensorPack {
  NVTETensor tensors[NVTE_TENSOR_PACK_MAX_SIZE];
  size_t size; /* How many are in use. */
} NVTETensorPack;

/* A new tensor is empty: fp32, shape [0], no data. */
NVTE_API NVTETensor nvte_create_tensor(NVTEScalingMode scaling_mode);
NVTE_API void nvte_destroy_tensor(NVTETensor tensor);

NVTE_API void nvte_set_tensor_param(NVTETensor* tensor, NVTETensorParam param_name,
                                    const NVTEBasicTensor* param);
NVTE_API NVTEBasicTensor nvte_get_tensor_param(const NVTETensor tensor, NVTETensorParam param_name);

NVTE_API NVTEShape nvte_make_shape(const size_t* data, size_t ndim);

/* These describe kNVTERowwiseData. A null handle reads as an empty tensor. */
NVTE_API void* nvte_tensor_data(const NVTETensor tensor);
NVTE_API NVTEShape nvte_tensor_shape(const NVTETensor tensor);
NVTE_API NVTEDType nvte_tensor_type(const NVTETensor tensor);
NVTE_API size_t nvte_tensor_ndims(const NVTETensor tensor);
NVTE_API size_t nvte_tensor_numel(const NVTETensor tensor);

/* Fills every slot with an empty tensor and sets size to 0. */
NVTE_API void nvte_tensor_pack_create(NVTETensorPack* pack);
NVTE_API void nvte_tensor_pack_destroy(NVTETensorPack* pack);

#ifdef __cplusplus
}
#endif

#endif /* TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_ */
