// Declarations with the names and forms that exported code relies on, so that it can be compiled
// without TFLM. With ARDUINO_ERA they have the forms of February 2023.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum TfLiteStatus { kTfLiteOk, kTfLiteError };
enum TfLiteType { kTfLiteFloat32, kTfLiteUInt8, kTfLiteInt8, kTfLiteInt16 };
#define TF_LITE_ENSURE_STATUS(call) \
  if ((call) != kTfLiteOk) return kTfLiteError

#ifndef TENSOR_BYTES
#define TENSOR_BYTES 32
#endif
union Values { void* data; float* f; uint8_t* uint8; };
struct Indices { int size, data[1]; };
struct TfLiteTensor { TfLiteType type; Values data; size_t bytes; char rest[TENSOR_BYTES - 12]; };
struct TfLiteEvalTensor { Values data; };
struct TfLiteAffineQuantization {};
struct TfLiteContext;
struct TfLiteNode { Indices* outputs; };

#ifdef ARDUINO_ERA
#define KERNEL TfLiteRegistration
#else
#define KERNEL TFLMRegistration
#endif
struct KERNEL {
  void* (*init)(TfLiteContext*, const char*, size_t);
  TfLiteStatus (*prepare)(TfLiteContext*, TfLiteNode*);
  TfLiteStatus (*invoke)(TfLiteContext*, TfLiteNode*);
};

namespace tflite {

enum BuiltinOperator : int {};
struct Model;
using TfLiteBridgeBuiltinParseFunction = void (*)();
const Model* GetModel(const void*);
uint32_t GetCurrentTimeTicks();
uint32_t ticks_per_second();
TfLiteStatus TfLiteEvalTensorByteLength(const TfLiteEvalTensor*, size_t*);
namespace micro {
TfLiteEvalTensor* GetEvalOutput(const TfLiteContext*, const TfLiteNode*, int);
}

KERNEL Register_CONV_2D_INT8(), Register_DEPTHWISE_CONV_2D_INT8(), Register_MAX_POOL_2D_INT8(),
    Register_FULLY_CONNECTED_INT8(), Register_SOFTMAX_INT8();

struct MicroOpResolver {
  virtual ~MicroOpResolver();
  virtual const KERNEL* FindOp(BuiltinOperator) const = 0;
  virtual const KERNEL* FindOp(const char*) const = 0;
#ifdef ARDUINO_ERA
  const KERNEL* FindOp(BuiltinOperator, int version) const;
#endif
  virtual TfLiteBridgeBuiltinParseFunction GetOpDataParser(BuiltinOperator) const = 0;
};

template <unsigned int>
struct MicroMutableOpResolver : MicroOpResolver {
  const KERNEL* FindOp(BuiltinOperator) const override;
  const KERNEL* FindOp(const char*) const override;
  TfLiteBridgeBuiltinParseFunction GetOpDataParser(BuiltinOperator) const override;
  TfLiteStatus AddCustom(const char*, KERNEL*);
  TfLiteStatus AddConv2D(KERNEL = {}), AddDepthwiseConv2D(KERNEL = {}), AddMaxPool2D(KERNEL = {}),
      AddReshape(), AddFullyConnected(KERNEL = {}), AddSoftmax(KERNEL = {});
};

struct SingleArenaBufferAllocator {
  SingleArenaBufferAllocator(uint8_t*, uint8_t*);
  virtual ~SingleArenaBufferAllocator();
  virtual uint8_t* AllocatePersistentBuffer(size_t, size_t);
  virtual uint8_t* AllocateTemp(size_t, size_t);
  virtual TfLiteStatus ResizeBuffer(uint8_t*, size_t, size_t);
  size_t GetPersistentUsedBytes() const;
};

class GreedyMemoryPlanner {
 public:
  virtual ~GreedyMemoryPlanner();
  virtual TfLiteStatus AddBuffer(int, int, int);
  virtual TfLiteStatus AddBuffer(int, int, int, int offset);
  static size_t per_buffer_size();

 private:
  static void operator delete(void*);
};

struct MicroAllocator {
  static MicroAllocator* Create(uint8_t*, size_t);
  static MicroAllocator* Create(SingleArenaBufferAllocator*, GreedyMemoryPlanner*);
};

struct MicroResourceVariables {
  static MicroResourceVariables* Create(MicroAllocator*, int);
};

struct MicroInterpreter {
  MicroInterpreter(const Model*, const MicroOpResolver&, MicroAllocator*, MicroResourceVariables*);
  TfLiteStatus AllocateTensors(), Invoke();
  TfLiteTensor *input(size_t), *output(size_t);
  size_t inputs_size() const, arena_used_bytes() const;
};

}  // namespace tflite
