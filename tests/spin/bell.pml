// The wake-ups of proto/board.h, with two senders and two receivers that take one value each.
//
// A sender may be stopped for good between its commit and its ring. When nothing more can happen, no receiver may
// sleep while a value whose send has returned is waiting. With -DFAULT=n, one rule is broken on purpose.
byte committed, taken;
byte returned;  // All sends up to this one count as returned, since their values come before its.
byte rings, sleepers;
bool is_asleep[2];

inline ring() {
  if
  :: sleepers > 0 ->
     if
     :: FAULT != 1 -> rings++
     :: else
     fi;
     atomic {
       if
       :: is_asleep[0] -> is_asleep[0] = false
       :: is_asleep[1] -> is_asleep[1] = false
       :: else
       fi
     }
  :: else
  fi
}

active [2] proctype receiver() {
  byte seen;
  do
  :: atomic { taken < committed -> taken++; break }
  :: else ->
     seen = rings;
     sleepers++;
     if
     :: taken < committed && FAULT != 2
     :: else -> atomic { is_asleep[_pid] = (rings == seen) };
end:    !is_asleep[_pid]
     fi;
     sleepers--
  od;
  if
  :: taken < committed && FAULT != 3 -> ring()
  :: else
  fi
}

active [2] proctype sender() {
  byte value;
  atomic { committed++; value = committed };
  if
  :: skip; ring(); atomic { returned = (value > returned -> value : returned) }
  :: skip  // It is stopped.
  fi
}

active proctype judge() {
  timeout;
  assert(taken >= returned || !(is_asleep[0] || is_asleep[1]))
}
