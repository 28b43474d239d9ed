#include "binding/message.h"

#include <stdexcept>
#include <utility>

namespace llm_kernels::binding {

Piece::Piece(const char* text) : text(text) {}

Piece::Piece(std::string text) : text(std::move(text)) {}

Piece::Piece(int64_t number) : text(std::to_string(number)) {}

Piece::Piece(Numbers numbers) : text("[") {
  for (size_t i = 0; i < numbers.count; ++i) text += join({i ? ", " : "", numbers.data[i]});
  text += "]";
}

std::string join(Text text) {
  std::string joined;
  for (const Piece& piece : text) joined += piece.text;
  return joined;
}

void refuse(const char* op, const Piece& name, Text expectation, Text got) {
  throw std::runtime_error(
      join({op, ": ", name, " must ", join(expectation), ", got ", join(got)}));
}

}  // namespace llm_kernels::binding
