#include "daemon/server/succession.h"

#include "daemon/journal/format.h"
#include "daemon/store/whole_file.h"

namespace tensorbus::server {
namespace {

std::uint64_t newest_journal(const store::Inheritance& inheritance) {
  const std::vector<std::uint64_t> numbers = inheritance.numbers_of(store::FileKind::journal);
  return numbers.empty() ? 0 : numbers.back();
}

}  // namespace

Succession::Succession(store::Inheritance inheritance, store::Program program)
    : inheritance_(std::move(inheritance)),
      program_(std::move(program)),
      store_(inheritance_),
      journal_(store_, newest_journal(inheritance_)),
      is_first_(!inheritance_.files.contains(journal_.name())) {}

std::unique_ptr<Handover> Succession::take_over(core::Registry& registry, Reclaimer& reclaimer) {
  std::unique_ptr<Handover> handover;
  if (!is_first_) {
    std::map<std::string, base::SharedFd> taken;
    const auto files = [&](const std::string& name) {
      base::SharedFd& file = taken[name];
      if (!file) file = reclaimer.adopt(inheritance_.take(name));
      return file;
    };
    handover = std::make_unique<Handover>(registry, store::read_whole(inheritance_.take(journal_.name())),
                                          files, inheritance_.is_upgrade);
    lineage_ = handover->lineage;
    journal_.inherit(handover->restorer.saved.answers);
    measure_inherited(registry);
  }
  // The last broker stored each of these and crashed before it wrote the record, or wrote that it had gone
  // and crashed before it dropped it. Their names may be given again.
  for (const auto& [name, file] : std::exchange(inheritance_.files, {})) store_.drop(name);
  rewrite_journal(registry);
  return handover;
}

void Succession::rewrite_journal(core::Registry& registry) {
  journal_.rewrite([&](const journal::Journal::Sink& sink) {
    save_lasting(registry, lineage_, sink);
    journal_.save_answers(sink, registry.has_ghosts());
  });
}

void Succession::check_successor() const { program_.check_reads(journal::journal_version); }

void Succession::hand_over(core::Registry& registry, std::span<Session* const> sessions,
                           const std::map<core::PeerId, int>& ghosts, int listener) {
  std::map<std::string, int> files;
  journal_.rewrite([&](const journal::Journal::Sink& sink) {
    files = save_for_upgrade(registry, lineage_, sessions, sink);
    journal_.save_answers(sink, registry.has_ghosts());
  });
  files.insert({{store::listener_name, listener}, {journal_.name(), journal_.file().get()}});
  if (const base::Fd* keeper = store_.keeper()) files.emplace(store::keeper_name, keeper->get());
  for (const auto& [ghost, socket] : ghosts)
    files.emplace(store::file_name(store::FileKind::client, ghost), socket);
  program_.run(files, true);
}

void measure_inherited(core::Registry& registry) {
  constexpr std::uint64_t block_bytes = 512;
  registry.segments().visit([](core::Segment& segment) {
    if (!segment.is_inherited() || segment.is_on_device()) return;
    struct stat status {};
    if (segment.is_sealed()) {
      segment.recharge(segment.file().bytes);
    } else if (fstat(segment.file().descriptor->get(), &status) == 0) {
      segment.recharge(static_cast<std::uint64_t>(status.st_blocks) * block_bytes);
    }
  });
}

}  // namespace tensorbus::server
