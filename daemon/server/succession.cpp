#include "daemon/server/succession.h"

#include "daemon/journal/records.h"
#include "daemon/journal/saver.h"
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

std::unique_ptr<journal::Restorer> Succession::take_over(core::Registry& registry, Reclaimer& reclaimer) {
  std::unique_ptr<journal::Restorer> restorer;
  if (!is_first_) {
    auto files = [&, taken = std::map<std::string, base::SharedFd>()](const std::string& name) mutable {
      base::SharedFd& file = taken[name];
      if (!file) file = reclaimer.adopt(inheritance_.take(name));
      return file;
    };
    restorer =
        std::make_unique<journal::Restorer>(registry, store::read_whole(inheritance_.take(journal_.name())),
                                            std::move(files), inheritance_.is_upgrade);
    lineage_ = restorer->lineage;
    journal_.inherit(restorer->answers);
    measure_inherited(registry);
  }
  // The journal had yet to mention these, or had done with them. Their names may be given again.
  for (const auto& [name, file] : std::exchange(inheritance_.files, {})) store_.drop(name);
  rewrite_journal(registry);
  return restorer;
}

void Succession::rewrite_journal(core::Registry& registry) {
  journal_.rewrite([&](const journal::Journal::Sink& sink) {
    journal::Saver(registry, sink).save_lasting(lineage_);
    journal_.save_answers(sink, registry.has_ghosts());
  });
}

void Succession::check_successor() const { program_.check_reads(journal::journal_version); }

void Succession::hand_over(core::Registry& registry, std::span<Session* const> sessions,
                           const std::map<core::PeerId, base::SharedFd>& ghosts, int listener) {
  std::map<std::string, int> files;
  journal_.rewrite([&](const journal::Journal::Sink& sink) {
    journal::Saver saver(registry, sink);
    saver.save_lasting(lineage_);
    journal_.save_answers(sink, registry.has_ghosts());
    saver.save_rest();
    for (Session* session : sessions) saver.save(*session);
    files = saver.files();
  });
  files.insert({{store::listener_name, listener}, {journal_.name(), journal_.file().get()}});
  if (const base::Fd* keeper = store_.keeper()) files.emplace(store::keeper_name, keeper->get());
  for (const auto& [ghost, socket] : ghosts)
    files.emplace(store::file_name(store::FileKind::client, ghost), socket->get());
  program_.run(files, true);
}

void measure_inherited(core::Registry& registry) {
  constexpr std::uint64_t block_bytes = 512;
  registry.segments().visit_inherited([](core::Segment& segment) {
    if (segment.is_on_device()) return;
    struct stat status {};
    if (segment.is_sealed()) {
      segment.recharge(segment.file().bytes);
    } else if (fstat(segment.file().descriptor->get(), &status) == 0) {
      segment.recharge(static_cast<std::uint64_t>(status.st_blocks) * block_bytes);
    }
  });
}

}  // namespace tensorbus::server
