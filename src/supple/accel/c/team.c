// Runs programs, on the caller's thread and on a team of others that never touch Python.
//
// Nobody waits for a thread that has not begun its share: the share is taken back. And a thread that finds its core
// wanted by another process stands aside. So a team is never much slower than one thread, on a busy machine or in the
// child of a fork, and since shares are independent, none of this changes a result.

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef long long i64;
typedef struct { void (*function)(void *const *, i64, i64); void *const *pointers; i64 rows; } Step;
typedef struct { char **pointer; i64 tensor, offset, size; } Patch;  // a pointer into an argument or a result
typedef struct { const Step *steps; i64 step_count; const Patch *patches; i64 patch_count; } Program;
typedef struct { const Program *program; char *const *tensors; } Call;

#define QUEUE 256
#define SPINS 200                 // before a waiting thread offers its core to others
#define AWAKE_NANOSECONDS 3000000  // without work, before a thread sleeps
#define CROWDED_NANOSECONDS 700000  // to get the core back after offering it: another process wants it
#define ASIDE_NANOSECONDS 30000000

enum { FREE, OFFERED, TAKEN };
typedef struct Team Team;
typedef struct { _Alignas(128) atomic_int state; const Step *step; Team *team; } Seat;

struct Team {
  int size;  // the caller has seat 0
  Call queue[QUEUE];
  _Alignas(128) _Atomic i64 queued, done;
  atomic_int has_leader, sleepers, members, is_closed;
  pthread_mutex_t mutex;
  pthread_cond_t work;
  Seat seats[];
};

static i64 now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// Returns whether it offered the core to others.
static int pause_briefly(int *spins) {
  if (++*spins % SPINS == 0) return sched_yield(), 1;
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

static void run(Team *team, int own, Call call, i64 part) {
  const Program *program = call.program;
  for (const Patch *patch = program->patches; patch < program->patches + program->patch_count; patch++)
    *patch->pointer = call.tensors[patch->tensor] + patch->offset + part * patch->size;
  for (const Step *step = program->steps; step < program->steps + program->step_count; step++)
    if (team && team->size > 1 && step->rows > 1) share_out(team, own, step);
    else step->function(step->pointers, 0, llabs(step->rows));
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

static void wake(Team *team) {
  if (!team->sleepers || pthread_mutex_trylock(&team->mutex)) return;
  pthread_cond_broadcast(&team->work);
  pthread_mutex_unlock(&team->mutex);
}

static void leave(Team *team) {
  if (--team->members == 0) free(team);
}

static void *serve(void *argument) {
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
      nanosleep(&(struct timespec){0, ASIDE_NANOSECONDS}, 0);
      crowded = 200;
    } else if (!idle_since) {
      idle_since = checked;
    } else if (checked - idle_since > AWAKE_NANOSECONDS) {
      pthread_mutex_lock(&team->mutex);
      team->sleepers++;
      struct timespec until;  // `wake` never waits for the mutex, so it may be missed
      clock_gettime(CLOCK_REALTIME, &until);
      until.tv_sec++;
      int has_work = !pthread_cond_timedwait(&team->work, &team->mutex, &until);
      team->sleepers--;
      pthread_mutex_unlock(&team->mutex);
      if (has_work) idle_since = 0;
    }
  }
  leave(team);
  return 0;
}

Team *supple_open(int size) {
  size_t bytes = sizeof(Team) + size * sizeof(Seat);
  Team *team = aligned_alloc(128, bytes);
  if (!team) return 0;
  memset(team, 0, bytes);
  team->size = size, team->members = 1;
  pthread_mutex_init(&team->mutex, 0);
  pthread_cond_init(&team->work, 0);
  sigset_t all, before;  // signals are for Python's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (int seat = 1; seat < size; seat++) {
    pthread_t thread;
    team->seats[seat].team = team, team->members++;
    if (pthread_create(&thread, 0, serve, &team->seats[seat])) team->members--;
    else pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, 0);
  return team;
}

// Helps with the queued calls until they are done.
void supple_wait(Team *team) {
  for (int spins = 0; team->done < team->queued;)
    if (!find_work(team, 0)) pause_briefly(&spins);
}

void supple_close(Team *team) {
  supple_wait(team);
  team->is_closed = 1;
  wake(team);
  leave(team);
}

// The call goes on after this returns. Its program and tensors have to live until `supple_wait`.
void supple_start(Team *team, const Program *program, char *const *tensors) {
  if (team->queued - team->done == QUEUE) supple_wait(team);
  team->queue[team->queued % QUEUE] = (Call){program, tensors};
  team->queued++;
  wake(team);
}

// Runs the program on each of `parts` equal parts of its tensors. With no team, it does so on this thread alone.
void supple_run(Team *team, const Program *program, char *const *tensors, i64 parts) {
  if (team) supple_wait(team), wake(team);
  for (i64 part = 0; part < parts; part++) run(team, 0, (Call){program, tensors}, part);
}
