// The slots of proto/board.h, with two senders, two receivers, and a broker that may crash at any step.
//
// Each statement is one access to shared memory. A client that is stopped or killed takes no further step, and
// every assertion must hold in every state, so those are among the schedules that spin tries. With -DFAULT=n,
// one rule is broken on purpose.
#define SLOTS 2
#define VALUES 3
#define BIT(value) (1 << (value))

// A slot's word: its lap, and a state.
#define FREE 0
#define READY 1
#define TAKEN 2
#define PULLED 3
#define CLOSED 4
#define WORD(value, state) ((value) / SLOTS * 8 + (state))
#define SLOT(value) slots[(value) % SLOTS]

byte slots[SLOTS];
bool must_ask;  // The status: values are queued or being pulled, or the board is recalled.

// What the broker knows, and what its journal has. The sets have a bit for each value.
typedef Books {
  byte first;     // The oldest value that has not been retired.
  byte next;      // The oldest that has not been admitted.
  byte queued;    // In the channel's queue.
  byte counted;   // Those whose storage has a hold other than its sender's.
}
Books books, journal;
byte freed;
bool has_crashed;

// The truth.
byte committed;  // So many sends have succeeded. Each sender releases its storage right afterwards.
byte received;   // So many values have reached a receiver.
bool is_recalled;

inline copy(to, from) {
  to.first = from.first; to.next = from.next; to.queued = from.queued; to.counted = from.counted
}

inline receive(value) {
  assert(value == received);  // Exactly once, and in order.
  received++
}

active [2] proctype sender() {
  byte value;
end:
  do
  :: atomic { value < VALUES && SLOT(value) > WORD(value, FREE) && SLOT(value) != WORD(value, CLOSED); value++ }
  :: value < VALUES && SLOT(value) == WORD(value, FREE) ->
     atomic {
       if
       :: FAULT == 1 || SLOT(value) == WORD(value, FREE) ->
          assert(!is_recalled && value == committed);
          SLOT(value) = WORD(value, READY);
          committed++
       :: else
       fi
     }
  od
}

active [2] proctype receiver() {
  byte value;
end:
  do
  :: atomic { value < VALUES && SLOT(value) > WORD(value, READY) && SLOT(value) != WORD(value, CLOSED); value++ }
  :: value < VALUES && SLOT(value) == WORD(value, READY) ->
     if
     :: !must_ask ->
        atomic {
          if
          :: SLOT(value) == WORD(value, READY) -> SLOT(value) = WORD(value, TAKEN); receive(value)
          :: else
          fi
        }
     :: else
     fi
  od
}

inline retire() {
  if
  :: SLOT(books.first) == WORD(books.first, TAKEN)
  :: else -> books.queued = books.queued | BIT(books.first)
  fi;
  books.first++
}

inline audit() {
  do
  :: atomic { books.first < books.next && SLOT(books.first) != WORD(books.first, READY); retire() }
  :: atomic {
       books.next < freed + SLOTS && SLOT(books.next) > WORD(books.next, FREE) &&
       SLOT(books.next) != WORD(books.next, CLOSED);
       books.counted = books.counted | BIT(books.next);
       books.next++
     }
  :: else -> break
  od
}

inline pull() {
  if
  :: FAULT != 2 -> must_ask = true
  :: else
  fi;
  atomic {
    if
    :: SLOT(books.first) == WORD(books.first, READY) -> SLOT(books.first) = WORD(books.first, PULLED)
    :: else
    fi;
    retire()
  }
}

inline free_slots() {
  do
  :: atomic { freed < books.first; SLOT(freed) = WORD(freed + SLOTS, FREE); freed++ }
  :: else -> break
  od
}

// A reply that the journal has is as good as received.
inline deliver_and_commit() {
  atomic {
    byte value = 0;
    do
    :: books.queued != 0 && (books.queued & BIT(value)) == 0 -> value++
    :: books.queued != 0 && (books.queued & BIT(value)) != 0 ->
       books.queued = books.queued & ~BIT(value); receive(value); break
    :: books.queued == 0 -> break
    od;
    value = 0;
    copy(journal, books)
  }
}

inline recall() {
  must_ask = true;
  do
  :: atomic { SLOT(books.next) == WORD(books.next, FREE); SLOT(books.next) = WORD(books.next, CLOSED) }
  :: books.next == freed + SLOTS || SLOT(books.next) < WORD(books.next, FREE) ||
     SLOT(books.next) == WORD(books.next, CLOSED) -> break
  :: books.next < freed + SLOTS && SLOT(books.next) > WORD(books.next, FREE) &&
     SLOT(books.next) != WORD(books.next, CLOSED) -> audit()
  od;
  do
  :: books.first < books.next -> pull()
  :: else -> break
  od;
  atomic { copy(journal, books); is_recalled = true };
  do
  :: books.queued != 0 -> deliver_and_commit()
  :: else -> break
  od;
  assert(received == committed)  // Nothing is lost.
}

active proctype broker() {
  byte releases;
  {
    do
    :: // It reads the senders' releases, audits, and then handles them.
       releases = committed;
       if
       :: FAULT != 3 -> audit()
       :: else
       fi;
       atomic { assert((books.counted & (BIT(releases) - 1)) == BIT(releases) - 1); releases = 0 }
    :: books.first < books.next -> pull()
    :: skip;  // Without it, the `else` below would give way to every other choice.
       if
       :: FAULT == 4 -> free_slots()
       :: else
       fi;
       if
       :: deliver_and_commit()
       :: atomic { copy(journal, books) }
       fi;
       free_slots();
       must_ask = (books.queued != 0 && FAULT != 5)
    :: break
    od;
    recall()
  } unless {
    has_crashed;
    // A successor starts from the journal and recalls the board. It may crash as well.
    do
    :: atomic { has_crashed = false; releases = 0; copy(books, journal); freed = books.first };
       { recall(); break } unless { has_crashed }
    od
  }
}

active proctype killer() {
  has_crashed = true;
end:
  !has_crashed;
  has_crashed = true
}
