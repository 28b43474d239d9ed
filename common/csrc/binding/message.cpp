#include "binding/message.h"

#include <cmath>
#include <cstdio>
#include <stdexcept>

namespace llm_kernels::binding {
namespace {

#define LLM_KERNELS_NAME(word, name, size) #name,
const char* const kDtypeNames[] = {LLM_KERNELS_DTYPES(LLM_KERNELS_NAME) "another dtype"};

std::string shown(const Piece& piece) {
  const auto* text = static_cast<const char*>(piece.data);
  switch (piece.kind) {
    case Piece::kText:
      return text;
    case Piece::kInteger:
      return std::to_string(piece.integer);
    case Piece::kDtype:
      return kDtypeNames[piece.integer];
    case Piece::kItem:
      return piece.integer < 0 ? text : join({text, "[", piece.integer, "]"});
    case Piece::kDevice:
      return piece.integer < 0 ? text : join({text, ":", piece.integer});
    case Piece::kNumber: {
      char digits[32] = "nan";  // printf would give a NaN its sign
      if (!std::isnan(piece.number)) std::snprintf(digits, sizeof digits, "%g", piece.number);
      return digits;
    }
    default: {
      std::string list;
      const auto* numbers = static_cast<const int64_t*>(piece.data);
      for (int64_t i = 0; i < piece.integer; ++i) list += join({numbers[i], ", "});
      return piece.kind == Piece::kLeading ? list : "[" + list.substr(0, list.size() - 2) + "]";
    }
  }
}

}  // namespace

std::string join(Text text) {
  std::string joined;
  for (const Piece& piece : text) joined += shown(piece);
  return joined;
}

void refuse(const char* op, Piece name, Text expectation, Text got) {
  throw std::runtime_error(join({op, ": ", name, " must "}) + join(expectation) + ", got " +
                           join(got));
}

}  // namespace llm_kernels::binding
