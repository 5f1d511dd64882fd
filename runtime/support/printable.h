#pragma once

// Names come from users' files, and may hold what a terminal would obey: control characters (C0,
// DEL and C1), marks that break or reorder a line, and bytes that are not UTF-8.

#include <mutex>
#include <ostream>
#include <streambuf>
#include <string>

namespace koila {

/// With '?' for each of those, so it stays on its line.
std::string printable(const std::string& name);

/// While this lives, none of those but the newline leaves the stream, whoever writes to it. A
/// character becomes "\uXXXX", which JSON reads as the same. Text is passed on in whole lines.
class PrintableStream final : private std::streambuf {
 public:
  explicit PrintableStream(std::ostream& stream);
  PrintableStream(const PrintableStream&) = delete;
  PrintableStream& operator=(const PrintableStream&) = delete;
  ~PrintableStream() override;

 private:
  std::streamsize xsputn(const char* text, std::streamsize count) override;
  int_type overflow(int_type character) override;
  int sync() override;
  bool pass_on(std::size_t count);

  std::ostream* stream_;
  std::streambuf* target_;
  std::mutex mutex_;
  std::string pending_;
};

}  // namespace koila
