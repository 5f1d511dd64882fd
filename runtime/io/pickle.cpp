#include "runtime/io/pickle.h"

#include <map>
#include <utility>

#include "runtime/support/fail.h"

namespace koila {
namespace {

[[noreturn]] void damaged_pickle() { fail("its pickle is damaged"); }

class Unpickler {
 public:
  Unpickler(std::string_view bytes, std::deque<Pickled>& objects)
      : bytes_(bytes), objects_(objects), other_(&objects.emplace_back()) {}

  const Pickled& run() {
    for (char code = take(1)[0]; code != '.'; code = take(1)[0]) step(code);
    return top();
  }

 private:
  using enum Pickled::Kind;
  using Items = std::vector<const Pickled*>;

  /// The names are those of Python's pickletools.
  void step(char code) {
    // clang-format off
    switch (code) {
      case '\x80': take(1); break;  // PROTO
      case '\x95': take(8); break;  // FRAME
      case '(': marks_.push_back(stack_.size()); break;  // MARK
      case 'q': memo_[number(1)] = &top(); break;  // BINPUT
      case 'r': memo_[number(4)] = &top(); break;  // LONG_BINPUT
      case '\x94': memo_.emplace(std::ssize(memo_), &top()); break;  // MEMOIZE
      case 'h': recall(number(1)); break;  // BINGET
      case 'j': recall(number(4)); break;  // LONG_BINGET
      case 'K': push({integer, number(1)}); break;  // BININT1
      case 'M': push({integer, number(2)}); break;  // BININT2
      case 'J': push({integer, static_cast<std::int32_t>(number(4))}); break;  // BININT
      case '\x8a': push_long(take(number(1))); break;  // LONG1
      case '\x8c': push({text, 0, take(number(1))}); break;  // SHORT_BINUNICODE
      case 'X': push({text, 0, take(number(4))}); break;  // BINUNICODE
      case 'N': case '\x88': case '\x89': skip(0); break;  // NONE, NEWTRUE, NEWFALSE
      case 'G': skip(8); break;  // BINFLOAT
      case 'C': skip(number(1)); break;  // SHORT_BINBYTES
      case 'B': skip(number(4)); break;  // BINBYTES
      case '\x96': skip(number(8)); break;  // BYTEARRAY8
      case ')': case ']': case '\x8f': group(sequence, 0); break;  // EMPTY_TUPLE, _LIST, _SET
      case '\x85': case '\x86': case '\x87': group(sequence, code - '\x84'); break;  // TUPLE1 to 3
      case 't': case '\x91': group(sequence, marked()); break;  // TUPLE, FROZENSET
      case '}': group(dict, 0); break;  // EMPTY_DICT
      case 'c': push_line(); push_line(); group(global, 2); break;  // GLOBAL
      case '\x93': group(global, 2); break;  // STACK_GLOBAL
      case 'R': case '\x81': group(call, 2); break;  // REDUCE, NEWOBJ
      case 'Q': group(persistent, 1); break;  // BINPERSID
      case 'b': pop(1); break;  // BUILD
      case 'a': extend(&Pickled::items, 1); break;  // APPEND
      case 'e': case '\x90': extend(&Pickled::items, marked()); break;  // APPENDS, ADDITEMS
      case 's': extend(&Pickled::entries, 2); break;  // SETITEM
      case 'u': extend(&Pickled::entries, marked()); break;  // SETITEMS
      default: fail("its pickle is damaged, or holds an object of an unusual kind");
    }
    // clang-format on
  }

  std::string_view take(std::size_t count) {
    if (count > bytes_.size()) damaged_pickle();
    return std::exchange(bytes_, bytes_.substr(count)).substr(0, count);
  }

  std::int64_t number(std::size_t bytes) {
    std::int64_t value = 0;
    take(bytes).copy(reinterpret_cast<char*>(&value), bytes);
    return value;
  }

  void push(Pickled object) { stack_.push_back(&objects_.emplace_back(std::move(object))); }

  void push_long(std::string_view digits) {
    std::int64_t value = !digits.empty() && (digits.back() & '\x80') != 0 ? -1 : 0;
    digits.copy(reinterpret_cast<char*>(&value), sizeof(value));
    push({digits.size() <= sizeof(value) ? integer : other, value});
  }

  void push_line() {
    push({text, 0, take(bytes_.find('\n'))});
    take(1);
  }

  /// A value that no tensor needs.
  void skip(std::size_t bytes) {
    take(bytes);
    stack_.push_back(other_);
  }

  void recall(std::int64_t key) {
    if (!memo_.contains(key)) damaged_pickle();
    stack_.push_back(memo_[key]);
  }

  Pickled& top() {
    if (stack_.empty()) damaged_pickle();
    return *stack_.back();
  }

  /// How many objects came after the last mark, which goes.
  std::size_t marked() {
    if (marks_.empty() || marks_.back() > stack_.size()) damaged_pickle();
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  Items pop(std::size_t count) {
    if (count > stack_.size()) damaged_pickle();
    Items items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  void group(Pickled::Kind kind, std::size_t count) { push({.kind = kind, .items = pop(count)}); }

  void extend(Items Pickled::* list, std::size_t count) {
    const Items more = pop(count);
    (top().*list).insert((top().*list).end(), more.begin(), more.end());
  }

  std::string_view bytes_;
  std::deque<Pickled>& objects_;
  Pickled* other_;
  std::vector<Pickled*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::int64_t, Pickled*> memo_;
};

}  // namespace

const Pickled& Pickled::operator[](std::size_t index) const {
  if (index >= items.size()) damaged_pickle();
  return *items[index];
}

const Pickled& parse_pickle(std::string_view bytes, std::deque<Pickled>& objects) {
  return Unpickler(bytes, objects).run();
}

}  // namespace koila
