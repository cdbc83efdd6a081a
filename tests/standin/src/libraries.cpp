// The cuBLAS and cuDNN calls whose outputs PyTorch reads.
// build.py generates a weak "return success" for every other function of those libraries.
#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {
int create_dummy_handle(void** handle) { static char object[256]; *handle = object; return 0; }
size_t element_size(int cudnn_type) { return cudnn_type == 0 ? 4 : cudnn_type == 1 ? 8 : 2; }

struct Tensor { int type, rank, dims[8], strides[8]; };
struct RnnData { size_t steps, batch; };

// Weight layout: for each layer and direction, its matrices; then likewise all the biases.
struct Rnn {
  int gates, directions, type, input, hidden, output, layers;
  int count() const { return layers * directions; }
  bool projects() const { return output != hidden; }
  // Matrices 0..gates-1 read the input, gates..2*gates-1 the state; 2*gates is the projection.
  int rows(int matrix) const { return matrix < 2 * gates ? hidden : projects() ? output : 0; }
  int columns(int layer, int matrix) const {
    if (matrix >= gates) return matrix < 2 * gates ? output : hidden;
    return layer < directions ? input : output * directions;
  }
  size_t matrix_offset(int layer, int matrix) const {
    size_t elements = 0, per_layer = 2 * gates + 1;
    for (size_t i = 0; i < layer * per_layer + matrix; i++)
      elements += size_t(rows(i % per_layer)) * columns(i / per_layer, i % per_layer);
    return elements * element_size(type);
  }
  size_t bias_offset(int layer, int matrix) const {
    return matrix_offset(count(), 0) + (size_t(layer) * 2 * gates + matrix) * hidden * element_size(type);
  }
};
}  // namespace

#define HANDLE(name) int name(void** handle) { return create_dummy_handle(handle); }
#define DESCRIPTOR(kind, Type)                                               \
  int cudnnCreate##kind##Descriptor(Type** d) { *d = new Type{}; return 0; } \
  int cudnnDestroy##kind##Descriptor(Type* d) { delete d; return 0; }

extern "C" {
// ---- cuBLAS
// PyTorch keeps a workspace for each handle, so forward's and backward's threads need different ones.
int cublasCreate_v2(void** handle) { *handle = new char[256]{}; return 0; }
HANDLE(cublasLtCreate) HANDLE(cublasLtMatmulDescCreate)
HANDLE(cublasLtMatmulPreferenceCreate) HANDLE(cublasLtMatrixLayoutCreate)
int cublasGetMathMode(void*, int* mode) { *mode = 0; return 0; }
int cublasGetPointerMode_v2(void*, int* mode) { *mode = 0; return 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

// ---- cuDNN convolutions: one engine, no workspace
HANDLE(cudnnCreate) HANDLE(cudnnCreateDropoutDescriptor) HANDLE(cudnnCreateConvolutionDescriptor)
HANDLE(cudnnCreateFilterDescriptor) HANDLE(cudnnCreateActivationDescriptor)
int cudnnBackendCreateDescriptor(int, void** descriptor) { return create_dummy_handle(descriptor); }
int cudnnBackendGetAttribute(void*, int name, int type, int64_t capacity, int64_t* count, void* values) {
  constexpr int TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, ATTR_KNOB_CHOICES = 302, ATTR_KNOB_INFO = 1302;
  bool has_one = type == TYPE_INT64 || (type == TYPE_DESCRIPTOR && name != ATTR_KNOB_CHOICES && name != ATTR_KNOB_INFO);
  if (count) *count = has_one;
  if (type == TYPE_INT64 && capacity && values) *(int64_t*)values = 0;
  return 0;
}

// ---- cuDNN batch norm: no workspace
using P = void*;
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(P, int, int, P, P, P, P, P, size_t* size) { *size = 0; return 0; }
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(P, int, int, P, P, P, P, P, P, P, size_t* size) { *size = 0; return 0; }
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(P, int, int, P, P, size_t* size) { *size = 0; return 0; }

// ---- cuDNN RNNs: a real weight layout, an estimated reserve space
DESCRIPTOR(Tensor, Tensor) DESCRIPTOR(RNN, Rnn) DESCRIPTOR(RNNData, RnnData)
int cudnnDropoutGetStatesSize(P, size_t* size) { *size = 1 << 20; return 0; }
int cudnnGetTensorNdDescriptor(Tensor* t, int capacity, int* type, int* rank, int* dims, int* strides) {
  *type = t->type, *rank = t->rank;
  std::copy_n(t->dims, std::min(capacity, t->rank), dims);
  std::copy_n(t->strides, std::min(capacity, t->rank), strides);
  return 0;
}
int cudnnSetRNNDataDescriptor(RnnData* d, int, int, int steps, int batch) { *d = {size_t(steps), size_t(batch)}; return 0; }
int cudnnSetRNNDescriptor_v8(Rnn* r, int, int cell, int, int bidirectional, int, int type, int, int,
                             int input, int hidden, int projection, int layers) {
  constexpr int GATES[] = {1, 1, 4, 3};  // ReLU, tanh, LSTM, GRU
  *r = {GATES[cell], 1 + bidirectional, type, input, hidden, projection ? projection : hidden, layers};
  return 0;
}
int cudnnGetRNNWeightSpaceSize(P, Rnn* r, size_t* size) { *size = r->bias_offset(r->count(), 0); return 0; }
int cudnnGetRNNWeightParams(P, Rnn* r, int layer, size_t, char* space, int matrix,
                            Tensor* matrix_shape, char** matrix_at, Tensor* bias_shape, char** bias_at) {
  int rows = r->rows(matrix), columns = r->columns(layer, matrix);
  if (matrix_shape) *matrix_shape = {r->type, 3, {1, rows, columns}, {rows * columns, columns, 1}};
  if (matrix_at) *matrix_at = space + r->matrix_offset(layer, matrix);
  if (bias_shape) *bias_shape = {r->type, 3, {1, rows, 1}, {rows, 1, 1}};
  if (bias_at) *bias_at = space + r->bias_offset(layer, matrix);
  return 0;
}
int cudnnGetRNNTempSpaceSizes(P, Rnn* r, int training, RnnData* x, size_t* workspace, size_t* reserve) {
  if (workspace) *workspace = 0;
  if (reserve) *reserve = training * x->steps * x->batch * r->count() * (r->gates + 1) * r->hidden * element_size(r->type);
  return 0;
}
}
