// Error text. Every refusal is a RuntimeError reading "OP: ARGUMENT must EXPECTATION, got WHAT".
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace llm_kernels::binding {

// Sizes or strides, which print as "[2, 3]".
struct Numbers {
  const int64_t* data;
  size_t count;
};

// One piece of a message. Pieces are only made once a call has failed.
struct Piece {
  Piece(const char* text);
  Piece(std::string text);
  Piece(int64_t number);
  Piece(Numbers numbers);

  std::string text;
};

using Text = std::initializer_list<Piece>;

std::string join(Text text);

[[noreturn, gnu::cold]] void refuse(const char* op, const Piece& name, Text expectation, Text got);

}  // namespace llm_kernels::binding
