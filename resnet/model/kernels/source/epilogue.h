// What is done to a product's sums before they are stored: function(sum + bias + addend).
#pragma once

#include "activation.h"
#include "elementary.h"

namespace resnet {

enum class Function { kNone, kRelu, kGelu, kGeluTanh };

inline bool is_gelu(Function function) { return function == Function::kGelu || function == Function::kGeluTanh; }

struct Epilogue {
  const float* addend = nullptr;  // laid out as the result
  const float* bias = nullptr;    // by channel
  Function function = Function::kNone;
};

inline Vector applied(Function function, Vector x) {
  if (function == Function::kGeluTanh) return gelu_tanh(x);
  return function == Function::kNone ? x : function == Function::kRelu ? rectified(x) : gelu(x);
}

}  // namespace resnet
