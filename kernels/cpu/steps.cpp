// Shares the tasks of a list of jobs among threads. It is compiled once for each instruction set, as VARIANT.
//
// The library starts no thread and allocates nothing. After `begin`, up to `threads` callers run `work`, and the jobs
// are done when all have returned. Tasks are claimed in order, and one only ever waits for tasks before it, so any
// number of callers finishes.
#include <sched.h>

#include "tasks.h"

namespace {

// The progress of one matrix of one job.
struct Progress {
    const Job* job;
    Index batch, first_task, end_task;
    char* shared;
    const Progress* previous_owner;  // of `shared`
    Index finished_tasks;
};

struct Run {
    Index threads;
    Pass pass;
    Progress* matrices;
    Index task_count;
    char* private_scratch;
    Index private_size;
    uint32_t float_mode;
    alignas(CACHE_LINE) Index next_task, next_thread;
};

// Scratch space holds the Run, then the Progress, what the tasks of some matrices share, and each thread's own part.
struct Layout {
    Index matrices = 0, sharing = 0, shared_size = 0, private_size = 0;
    Run* run;
    Progress* progress;
    char *shared, *private_scratch;

    Layout(const Job* jobs, Index count, Index threads, Arena& arena) {
        for (const Job* job = jobs; job != jobs + count; ++job) {
            matrices += job->view.batch;
            sharing += job->rule.subspace == Subspace::basis ? job->view.batch : job->clip != nullptr;
            shared_size = larger(shared_size, shared_bytes(*job));
            private_size = larger(private_size, private_bytes(*job, threads));
        }
        sharing = smaller(sharing, smaller(threads, 2 + threads / 16));
        run = arena.take<Run>(1);
        progress = arena.take<Progress>(matrices);
        shared = arena.take<char>(sharing * shared_size);
        private_scratch = arena.take<char>(threads * private_size);
    }
};

// torch.set_flush_denormal acts on the calling thread alone. Every thread has to follow it, or results would depend on
// which thread took a task.
#if defined(__x86_64__)
uint32_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint32_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
uint32_t float_mode() {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return uint32_t(mode);
}
void set_float_mode(uint32_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(uint64_t(mode)) : "memory"); }
#else
uint32_t float_mode() { return 0; }
void set_float_mode(uint32_t) {}
#endif

uintptr_t aligned(char* scratch) { return (reinterpret_cast<uintptr_t>(scratch) + CACHE_LINE - 1) & -CACHE_LINE; }

int64_t scratch_bytes(const Job* jobs, Index count, Index threads) {
    Arena arena{0};
    Layout(jobs, count, threads, arena);
    return arena.next + CACHE_LINE;
}

void begin(const Job* jobs, Index count, Index threads, Pass pass, char* scratch) {
    Arena arena{aligned(scratch)};
    const Layout layout(jobs, count, threads, arena);
    Progress* matrix = layout.progress;
    Index task_count = 0, sharing = 0;
    const Progress* oldest_owner = layout.progress;
    for (const Job* job = jobs; job != jobs + count; ++job) {
        const Tasks tasks(*job, threads, pass);
        if (pass == Pass::measure ? !job->clip : pass != Pass::project && is_skipped(*job)) continue;
        for (Index batch = 0; batch < (pass == Pass::measure ? 1 : job->view.batch); ++batch, ++matrix) {
            *matrix = {job, batch, task_count, task_count + tasks.preparations + tasks.blocks, nullptr, nullptr, 0};
            task_count = matrix->end_task;
            if (!tasks.preparations) continue;
            matrix->shared = layout.shared + sharing % layout.sharing * layout.shared_size;
            if (++sharing <= layout.sharing) continue;
            while (!oldest_owner->shared) ++oldest_owner;
            matrix->previous_owner = oldest_owner++;
        }
    }
    *layout.run = {
        threads, pass, layout.progress, task_count, layout.private_scratch, layout.private_size, float_mode(), 0, 0};
}

void wait_for(const Progress& matrix, Index tasks) {
    while (__atomic_load_n(&matrix.finished_tasks, __ATOMIC_ACQUIRE) < tasks) sched_yield();
}

void work(char* scratch) {
    Run& run = *reinterpret_cast<Run*>(aligned(scratch));
    const Index thread = __atomic_fetch_add(&run.next_thread, 1, __ATOMIC_RELAXED);
    if (thread >= run.threads) return;
    const uint32_t own_mode = float_mode();
    set_float_mode(run.float_mode);
    Progress* matrix = run.matrices;
    for (Index claimed; (claimed = __atomic_fetch_add(&run.next_task, 1, __ATOMIC_RELAXED)) < run.task_count;) {
        while (claimed >= matrix->end_task) ++matrix;
        const Tasks tasks(*matrix->job, run.threads, run.pass);
        const Index task = claimed - matrix->first_task;
        if (const Progress* owner = matrix->previous_owner) wait_for(*owner, owner->end_task - owner->first_task);
        if (task >= tasks.preparations) wait_for(*matrix, tasks.preparations);
        char* const own_scratch = run.private_scratch + thread * run.private_size;
        Task{*matrix->job, run.pass, matrix->batch, matrix->shared, own_scratch}.run(tasks, task);
        __atomic_fetch_add(&matrix->finished_tasks, 1, __ATOMIC_RELEASE);
    }
    set_float_mode(own_mode);
}

}  // namespace

extern const Variant VARIANT = {scratch_bytes, begin, work};
