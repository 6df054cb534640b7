// Runs programs, on the caller's thread and on a team of others that never touch Python.
//
// Nobody waits for a thread that has not begun its share: the share is taken back. And a thread that finds its core
// wanted by another process stands aside. So a team is never much slower than one thread, on a busy machine or in the
// child of a fork, and since shares are independent, none of this changes a result.

#include <stdatomic.h>
#include <stdlib.h>

// A step with no function is a check: where its flag is set, the program stops, and `rows` is the error's number.
typedef struct { void (*function)(void *const *, i64, i64); void *const *pointers; i64 rows; } Step;
typedef struct { char **pointer; i64 tensor, offset, size; } Patch;  // a pointer into an argument or a result
typedef struct { const Step *steps; i64 step_count; const Patch *patches; i64 patch_count; } Program;
typedef struct { const Program *program; char *const *tensors; } Call;

#define QUEUE 256
#define SPINS 200                 // before a waiting thread offers its core to others
#define AWAKE_NANOSECONDS 3000000  // without work, before a thread sleeps
#define CROWDED_NANOSECONDS 700000  // to get the core back after offering it: another process wants it
#define ASIDE_MILLISECONDS 30

enum { FREE, OFFERED, TAKEN };
typedef struct Team Team;
typedef struct { _Alignas(128) atomic_int state; const Step *step; Team *team; Thread thread; } Seat;

struct Team {
  int size;  // the caller has seat 0
  void *memory;
  Call queue[QUEUE];
  _Alignas(128) _Atomic i64 queued, done;
  atomic_int has_leader, sleepers, is_parked, is_closed;
  Bell work;
  Seat seats[];
};

// Returns whether it offered the core to others.
static int pause_briefly(int *spins) {
  if (++*spins % SPINS == 0) return offer_core(), 1;
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
  return 0;
}

static int swap(atomic_int *value, int from, int to) {
  return *value == from && atomic_compare_exchange_strong(value, &from, to);
}

static void do_share(const Step *step, int seat, int seats) {
  step->function(step->pointers, step->rows * seat / seats, step->rows * (seat + 1) / seats);
}

// A seat always gets the same share of the rows, which so stay in its core's cache from step to step.
static void share_out(Team *team, int own, const Step *step) {
  for (int seat = 0; seat < team->size; seat++)
    if (seat != own) {
      team->seats[seat].step = step;
      atomic_store_explicit(&team->seats[seat].state, OFFERED, memory_order_release);
    }
  do_share(step, own, team->size);
  for (int seat = 0; seat < team->size; seat++)
    if (swap(&team->seats[seat].state, OFFERED, FREE)) do_share(step, seat, team->size);
  for (int seat = 0, spins = 0; seat < team->size; seat++)
    while (team->seats[seat].state != FREE) pause_briefly(&spins);
}

static i64 run(Team *team, int own, Call call, i64 part) {
  const Program *program = call.program;
  for (const Patch *patch = program->patches; patch < program->patches + program->patch_count; patch++)
    *patch->pointer = call.tensors[patch->tensor] + patch->offset + part * patch->size;
  for (const Step *step = program->steps; step < program->steps + program->step_count; step++)
    if (!step->function) {
      if (*(const u8 *)step->pointers[0]) return step->rows;
    } else if (team && team->size > 1 && step->rows > 1) {
      share_out(team, own, step);
    } else {
      step->function(step->pointers, 0, llabs(step->rows));
    }
  return 0;
}

// The function of a step whose rows are programs, with no check and no patch. Whatever its share, a thread takes the
// next one that nobody has begun, so a slow core holds up nobody.
typedef struct { _Atomic i64 begun, shared; i64 count; const Program *programs[]; } Lanes;
EXPORT void supple_run_lanes(void *const *pointers, i64 start, i64 stop) {
  Lanes *lanes = (Lanes *)pointers;
  if (start == stop) return;
  for (i64 lane; (lane = lanes->begun++) < lanes->count;) run(0, 0, (Call){lanes->programs[lane], 0}, 0);
  if ((lanes->shared += stop - start) == lanes->count) lanes->begun = lanes->shared = 0;
}

// Does a share that is offered, or else the next queued call if nobody else has begun it.
static int find_work(Team *team, int own) {
  Seat *seat = &team->seats[own];
  if (swap(&seat->state, OFFERED, TAKEN)) {
    do_share(seat->step, own, team->size);
    atomic_store_explicit(&seat->state, FREE, memory_order_release);
    return 1;
  }
  if (team->done == team->queued || !swap(&team->has_leader, 0, 1)) return 0;
  for (; team->done < team->queued; team->done++) run(team, own, team->queue[team->done % QUEUE], 0);
  team->has_leader = 0;
  return 1;
}

// It never waits for the lock, which in the child of a fork may be held for ever. So a sleeper may miss it.
static void wake(Team *team) {
  if (team->is_parked) team->is_parked = 0;
  if (team->sleepers && try_lock(&team->work)) ring(&team->work), unlock(&team->work);
}

static THREAD_FUNCTION serve(void *argument) {
  Seat *seat = argument;
  Team *team = seat->team;
  i64 idle_since = 0, checked = 0;
  for (int spins = 0, crowded = 0; !team->is_closed;) {
    if (find_work(team, seat - team->seats)) idle_since = 0;
    if ((spins + 1) % SPINS == 0) checked = now();
    if (!pause_briefly(&spins)) continue;
    spins = 0;
    crowded = now() - checked > CROWDED_NANOSECONDS ? crowded + 100 : crowded - (crowded > 0);
    if (crowded > 250) {
      sleep_for(ASIDE_MILLISECONDS);
      crowded = 200;
    } else if (!idle_since) {
      idle_since = checked;
    } else if (team->is_parked || checked - idle_since > AWAKE_NANOSECONDS) {
      lock(&team->work);
      team->sleepers++;
      if (team->is_closed || team->done < team->queued || await_for_a_second(&team->work)) idle_since = 0;
      team->sleepers--;
      unlock(&team->work);
    }
  }
  return 0;
}

EXPORT Team *supple_open(int size) {
  char *memory = calloc(1, sizeof(Team) + size * sizeof(Seat) + _Alignof(Team));
  if (!memory) return 0;
  Team *team = (Team *)(memory + _Alignof(Team) - (size_t)memory % _Alignof(Team));
  team->size = size, team->memory = memory;
  make_bell(&team->work);
  for (Seat *seat = team->seats + 1; seat < team->seats + size; seat++) {
    seat->team = team;
    if (!start_thread(&seat->thread, serve, seat)) seat->team = 0;
  }
  return team;
}

// Helps with the queued calls until they are done.
EXPORT void supple_wait(Team *team) {
  for (int spins = 0; team->done < team->queued;)
    if (!find_work(team, 0)) pause_briefly(&spins);
}

// The threads sleep as soon as they have no work, until the next call.
EXPORT void supple_park(Team *team) { team->is_parked = 1; }

EXPORT void supple_close(Team *team) {
  supple_wait(team);
  team->is_closed = 1;
  lock(&team->work), ring(&team->work), unlock(&team->work);
  for (Seat *seat = team->seats + 1; seat < team->seats + team->size; seat++)
    if (seat->team) join_thread(seat->thread);
  free(team->memory);
}

// The calls go on after this returns. Their programs hold no check, and live, like their tensors, until `supple_wait`.
EXPORT void supple_start(Team *team, const Call *calls, i64 count) {
  for (const Call *call = calls; call < calls + count; call++) {
    if (team->queued - team->done == QUEUE) supple_wait(team);
    team->queue[team->queued % QUEUE] = *call;
    team->queued++;
    wake(team);
  }
}

// Runs the program on each of `parts` equal parts of its tensors. With no team, it does so on this thread alone.
// Returns the number of the error at which it stopped, or 0.
EXPORT i64 supple_run(Team *team, const Program *program, char *const *tensors, i64 parts) {
  if (team) supple_wait(team), wake(team);
  i64 error = 0;
  for (i64 part = 0; part < parts && !error; part++) error = run(team, 0, (Call){program, tensors}, part);
  return error;
}

// The programs hold no check.
EXPORT void supple_run_all(Team *team, const Call *calls, i64 count) {
  for (const Call *call = calls; call < calls + count; call++) supple_run(team, call->program, call->tensors, 1);
}
