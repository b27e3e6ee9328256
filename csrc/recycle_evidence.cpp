#include "recycle_evidence.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "require.h"

namespace outrider::recycle {
namespace {

constexpr float kSharedMemory = 48, kRequestMemory = 4;  // rows, for one context
constexpr int kMostAnswerTokens = 1 << 19;
constexpr int kLongestEdit = 12;  // tokens after which a copy that broke off may still be taken up again

// The kinds of context. The last two reach further than their length: one skips a token, and the other knows that in
// this text a new line was last followed by "2", say.
enum Key { kOne, kTwo, kSkipping, kIndirect, kThree, kFour, kKeys };
constexpr int kSeedKeys = kThree;  // longer contexts are too sparse for a table, and are matched in the text
// A request's rows by position: the real one, and the rejected ones, which often go on alike after another word.
enum { kRealRow = kKeys, kRejectedRows };

uint64_t key_of(int32_t token) { return hashed(kOne, token); }

std::array<uint64_t, kKeys> keys_of(const int32_t* last, int32_t last_follower) {
  const uint64_t one = key_of(last[0]), two = hashed(one, last[1]), three = hashed(two, last[2]);
  return {one,
          two,
          hashed(hashed(kSkipping << 28, last[1]), kNoToken),
          hashed(~one, last_follower),
          three,
          hashed(three, last[3])};
}

float squashed(float count) { return std::log(1 + count) / 4; }
float saturated(float x, float half) { return x / (x + half); }

Evidence::Candidate& candidate_for(Evidence& evidence, int32_t token) {
  for (Evidence::Candidate& candidate : evidence.candidates) {
    if (candidate.token == token) return candidate;
  }
  return evidence.candidates.emplace_back(Evidence::Candidate{token, 0, {}});
}

}  // namespace

Seed::Seed(std::span<const int32_t> tokens, std::span<const uint8_t> counted)
    : table(std::clamp(static_cast<int>(std::bit_width(tokens.size())), 8, 18)), text(3, 5, 17) {
  require(tokens.size() <= kMaxSize, "the seed is too long");
  for (int32_t token : tokens) {
    require(token >= kNoToken && token < kMaxSize, "the seed has an impossible token");
    text.append(token);
    if (token == kNoToken) continue;
    if (static_cast<size_t>(token) >= commonness.size()) commonness.resize(token + 1);
    ++commonness[token];
  }
  for (float& count : commonness) count = count ? squashed(count) / 2 : 0;

  if (!counted.empty()) {
    require(counted.size() == table.places().size_bytes(), "the seed's table has the wrong size");
    std::memcpy(table.places().data(), counted.data(), counted.size());
    bool sound = true;
    for (const Followers& followers : table.places()) {
      sound &= followers.mass >= 0 && followers.mass <= 4.0f * kMaxSize;
      for (const auto& [token, weight] : followers.top) {
        sound &= (static_cast<uint32_t>(token) < commonness.size()) & (weight >= 0) & (weight <= kMaxSize);
      }
    }
    require(sound, "the seed's table is damaged");
    return;
  }

  // Pairs of context and follower are counted apart, since a slot holds too few followers to find the commonest.
  const int bits = std::bit_width(tokens.size()) + 3;
  std::vector<uint16_t> counts(size_t{1} << bits);
  std::vector<int32_t> last_followers(commonness.size(), kNoToken);
  struct Pair {
    uint64_t key;
    int32_t token;
    uint16_t* count;
  };
  std::vector<Pair> pairs;  // a few at a time, so that their cache misses overlap
  for (size_t at = 2; at < tokens.size(); ++at) {
    const int32_t token = tokens[at], last[] = {tokens[at - 1], tokens[at - 2], kNoToken, kNoToken};
    if (token != kNoToken && last[0] != kNoToken) {
      const auto keys = keys_of(last, std::exchange(last_followers[last[0]], token));
      for (uint64_t key : std::span(keys).first<kSeedKeys>()) {
        pairs.push_back({key, token, &counts[hashed(key, token) >> (64 - bits)]});
        table.prefetch(key);
        __builtin_prefetch(pairs.back().count);
      }
    }
    if (pairs.size() < 64 && at + 1 < tokens.size()) continue;
    for (const Pair& pair : pairs) {
      Followers& followers = table.claim(pair.key);
      Follower& place = followers.place_for(pair.token);
      *pair.count += *pair.count < UINT16_MAX;
      followers.mass += 1;
      if (place.token == pair.token || !place.weight) {
        place = {pair.token, place.weight + 1};
      } else if (*pair.count > place.weight) {
        place = {pair.token, std::min<float>(*pair.count, place.weight + 1)};
      }
    }
    pairs.clear();
  }
}

void Memory::learn(const Lesson& lesson) {
  const auto keys = keys_of(lesson.context.data(), lesson.last_follower);
  for (uint64_t key : keys) table.prefetch(key);
  for (uint64_t key : keys) table.claim(key).add(lesson.top, lesson.weight, kSharedMemory);
}

void Memory::add_answer(std::span<const int32_t> tokens) {
  for (int32_t token : tokens) {
    if (answers.size() >= kMostAnswerTokens) answers.keep_last(kMostAnswerTokens / 2);
    answers.append(token);
  }
  answers.append(kNoToken);
}

History::Urge History::Urge::at(int later) const {
  const float age = static_cast<float>(std::clamp(later - position, 0, 2000));
  return {token, later, age < 30 ? brief * std::exp(-0.4f * age) : 0, lasting * std::exp(-0.02f * age)};
}

History::History(std::shared_ptr<const Seed> seed, std::shared_ptr<Memory> memory, std::span<const int32_t> prompt)
    : seed_(std::move(seed)),
      memory_(std::move(memory)),
      salt_(hashed(0, static_cast<int64_t>(++memory_->started))),
      prompt_length_(static_cast<int>(prompt.size())) {
  for (int32_t token : prompt) count(token);
}

void History::count(int32_t token) {
  require(token >= 0, "a token cannot be negative");
  Use& use = uses_[token % kPlaces];
  use = {token, use.token == token ? use.count + 1 : 1, text_.size()};
  text_.append(token);
}

void History::append(int32_t token) {
  count(token);
  Copy best{0, text_.size(), 2};
  text_.matches(window_of(tokens()), [&](int place, int length) {
    if (length > best.length) best.source = place, best.length = length;
  });
  // A chance match just after an edit must not hide the long copy that the edit broke.
  if (best.source && best.length + 2 * (best.end - copy_.end) > std::min(copy_.length, kLongestEdit)) copy_ = best;
}

Lesson History::learn(const Window& window, int position, const Top& top, float weight, bool real) {
  const Lesson lesson{{window[0], window[1], window[2], window[3]}, text_.last_follower(window), weight, top};
  const auto keys = keys_of(window.data(), lesson.last_follower);
  for (uint64_t key : {keys[kOne], keys[kTwo], hashed(real ? kRealRow << 28 : kRejectedRows << 28, position)}) {
    memory_->requests.claim(key ^ salt_).add(top, weight, kRequestMemory);
  }
  for (const auto& [token, probability] : top) {
    if (!probability) continue;
    Urge& urge = urges_[token % kPlaces];
    urge = urge.token == token ? urge.at(std::max(position, urge.position)) : Urge{token, position};
    // What the target is sure of gets said. It is the runners-up that are still to come.
    const float more = weight * std::sqrt(probability) * (real ? 1 - probability : 1);
    urge.brief += more, urge.lasting += more;
  }
  return lesson;
}

void History::add_tables(const Window& window, int depth, Evidence& evidence) const {
  const int position = text_.size() + depth;
  const auto keys = keys_of(window.data(), text_.last_follower(window));
  const Table &own = memory_->requests, &shared = memory_->table, &seed = seed_->table;
  for (int kind = 0; kind < kKeys; ++kind) shared.prefetch(keys[kind]);
  for (int kind = 0; kind < kSeedKeys; ++kind) seed.prefetch(keys[kind]);

  // The token that the last one beat is often of the same kind, and may be better known.
  const Followers* last_row = own.find(hashed(kRealRow << 28, text_.size() - 1) ^ salt_);
  Follower rival{kNoToken, 0};
  if (last_row && !depth) {
    for (const Follower& other : last_row->top) {
      if (other.token != window[0] && other.weight > rival.weight) rival = other;
    }
  }

  const Followers* const found[Evidence::kTables] = {
      shared.find(keys[kOne]),
      shared.find(keys[kTwo]),
      shared.find(keys[kThree]),
      shared.find(keys[kFour]),
      shared.find(keys[kSkipping]),
      shared.find(keys[kIndirect]),
      seed.find(keys[kOne]),
      seed.find(keys[kTwo]),
      seed.find(keys[kSkipping]),
      seed.find(keys[kIndirect]),
      own.find(keys[kOne] ^ salt_),
      own.find(keys[kTwo] ^ salt_),
      own.find(hashed(kRejectedRows << 28, position) ^ salt_),
      own.find(hashed(kRejectedRows << 28, position - 1) ^ salt_),
      depth < 2 ? last_row : nullptr,
      shared.find(key_of(rival.token)),
      seed.find(key_of(rival.token)),
  };
  static constexpr float kTrust[Evidence::kTables] = {1, 2, 3, 3, .4f, 1, 1, 2, .4f, 1, 1, 2, 1, .3f, .5f, .4f, .4f};
  for (int table = 0; table < Evidence::kTables; ++table) {
    if (!found[table] || !(found[table]->mass > 0)) continue;
    const float mass = found[table]->mass, sureness = saturated(mass, 1.5f);
    float largest = 0;
    for (const auto& [token, weight] : found[table]->top) {
      const float share = std::min(weight / mass, 1.0f);
      if (share < 0.004f) continue;
      largest = std::max(largest, share);
      Evidence::Candidate& candidate = candidate_for(evidence, token);
      candidate.support += kTrust[table] * std::sqrt(share) * (1 + sureness) / 2;
      std::ranges::copy(std::array{std::sqrt(std::sqrt(share)), share, std::sqrt(share) * sureness},
                        &candidate.inputs[3 * table]);
    }
    std::ranges::copy(std::array{sureness, squashed(mass) / 2, largest}, &evidence.shared[3 * table]);
  }
  evidence.shared.rbegin()[0] = std::sqrt(rival.weight);
}

void History::add_texts(const Window& window, int depth, Evidence& evidence) const {
  constexpr int kResumed = Evidence::kOwn - 10;
  const int position = text_.size() + depth, gap = position - copy_.end;
  const bool copied = copy_.length && gap <= kLongestEdit + depth;
  int index = 0;
  for (const Text* text : std::array<const Text*, Evidence::kTexts>{&text_, &memory_->answers, &seed_->text}) {
    const int first = 3 * Evidence::kTables + 8 * index;
    const std::vector<int32_t>& tokens = text->tokens();
    float total = 0, count = 0, longest = 0;
    text->matches(window, [&](int place, int length) {
      // Agreement beyond the first difference shows a parallel passage.
      float alike = 0;
      for (int back = length + 1; back < std::min({place, length + 9, kWindow}); ++back) {
        alike += tokens[place - 1 - back] == window[back];
      }
      const float run = static_cast<float>(length), weight = (run + alike / 2) * (run + alike / 2);
      Evidence::Candidate& candidate = candidate_for(evidence, tokens[place]);
      float* inputs = &candidate.inputs[first];
      inputs[0] = std::max(inputs[0], saturated(run, 1.5f));
      inputs[1] = std::max(inputs[1], saturated(run * run, 50));
      inputs[2] += weight;
      inputs[3] += 1;
      inputs[4] = std::max(inputs[4], saturated(alike, 3));
      inputs[5] = std::max(inputs[5], 1 / (1 + count));  // for being the latest
      if (text == &text_) {
        inputs[place < prompt_length_ ? 6 : 7] = 1;
        if (copied && place >= copy_.source && place <= copy_.source + gap + kLongestEdit) {
          candidate.inputs[kResumed] = 1;
          candidate.support += 0.5f;
        }
      }
      total += weight, count += 1, longest = std::max(longest, run);
    });
    for (Evidence::Candidate& candidate : evidence.candidates) {
      float* inputs = &candidate.inputs[first];
      if (!inputs[3]) continue;
      inputs[2] /= total;
      inputs[3] = 2 * squashed(inputs[3]);
      candidate.support += 4 * inputs[0] * std::sqrt(inputs[2]);
    }
    std::ranges::copy(std::array{saturated(longest, 1.5f), saturated(longest * longest, 50), squashed(count)},
                      &evidence.shared[3 * Evidence::kTables + 3 * index++]);
  }

  if (!copied || !gap) return;
  // The copy may go on after an insertion, after a replacement of the same length, or after one of a single token.
  int input = kResumed;
  for (int place : {copy_.source, copy_.source + gap, copy_.source + 1}) {
    ++input;
    if (place >= text_.size()) continue;
    Evidence::Candidate& candidate = candidate_for(evidence, tokens()[place]);
    candidate.inputs[input] = saturated(static_cast<float>(copy_.length), 6);
    candidate.support += candidate.inputs[input];
  }
  evidence.shared.rbegin()[1] = saturated(static_cast<float>(copy_.length), 6);
  evidence.shared.rbegin()[2] = 1 / static_cast<float>(gap);
}

void History::gather(const Window& window, int depth, Evidence& evidence) const {
  evidence.shared = {};
  evidence.candidates.clear();
  add_tables(window, depth, evidence);
  add_texts(window, depth, evidence);

  const auto commonness = [&](int32_t token) {
    return static_cast<size_t>(token) < seed_->commonness.size() ? seed_->commonness[token] : 0;
  };
  auto& candidates = evidence.candidates;
  if (candidates.size() > Evidence::kMost) {
    thread_local std::vector<float> supports;
    supports.clear();
    for (const auto& candidate : candidates) supports.push_back(candidate.support);
    std::ranges::nth_element(supports, supports.begin() + Evidence::kMost - 1, std::greater());
    std::erase_if(candidates, [&](const auto& one) { return one.support < supports[Evidence::kMost - 1]; });
    candidates.resize(Evidence::kMost);
  }
  const int position = text_.size() + depth;
  for (auto& [token, support, all] : candidates) {
    const auto inputs = all.rbegin();
    inputs[0] = commonness(token);
    if (const Urge& urge = urges_[token % kPlaces]; urge.token == token) {
      const Urge now = urge.at(position);
      inputs[1] = saturated(now.brief, 0.2f), inputs[2] = saturated(now.lasting, 0.7f);
    }
    if (const Use& use = uses_[token % kPlaces]; use.token == token) {
      inputs[3] = squashed(static_cast<float>(use.count));
      inputs[4] = saturated(20, static_cast<float>(position - use.position));
    }
    const auto back = std::ranges::find(window, token) - window.begin();
    if (back < kWindow) inputs[5] = 1 / static_cast<float>(1 + back);
  }
  evidence.shared.rbegin()[3] = depth > 0;
  evidence.shared.rbegin()[4] = commonness(window[0]);
  evidence.shared.rbegin()[5] = saturated(static_cast<float>(position - prompt_length_), 30);
}

}  // namespace outrider::recycle
