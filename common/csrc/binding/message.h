// Error text. Every refusal is a RuntimeError reading "OP: ARGUMENT must EXPECTATION, got WHAT".
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "binding/dtype.h"

namespace llm_kernels::binding {

// Sizes or strides, which print as "[2, 3]".
struct Numbers {
  const int64_t* data;
  int64_t count;
};

// One piece of a message. It is plain data, so that the hundreds of refusals take little code.
struct Piece {
  enum Kind : uint8_t { kText, kInteger, kNumber, kDtype, kList, kLeading, kItem, kDevice };

  // For kItem and kDevice, `text` with the index `integer`, unless that is negative.
  Piece(Kind kind, const void* data, int64_t integer) : kind(kind), data(data), integer(integer) {}
  Piece(const char* text) : Piece(kText, text, 0) {}
  Piece(int64_t integer) : Piece(kInteger, nullptr, integer) {}
  Piece(int integer) : Piece(int64_t{integer}) {}
  Piece(Dtype dtype) : Piece(kDtype, nullptr, dtype) {}
  Piece(Numbers numbers) : Piece(kList, numbers.data, numbers.count) {}
  Piece(double number) : kind(kNumber), data(nullptr), number(number) {}

  Kind kind;
  const void* data;
  union {
    int64_t integer;
    double number;
  };
};

using Text = std::initializer_list<Piece>;

std::string join(Text text);

[[noreturn, gnu::cold]] void refuse(const char* op, Piece name, Text expectation, Text got);

}  // namespace llm_kernels::binding
