/* What a task waits for, by the function that it is suspended in. A future does not say who will complete it. */
#include "cpython/reader_tasks.h"

/* The first that fits holds. */
static const Rule rules[] = {
    {"/asyncio/tasks.py", "sleep", RANK_FOR_EVENT, AWAITS_TIMER},
    {"/asyncio/streams.py", "._wait_for_data", RANK_FOR_EVENT, AWAITS_SOCKET, "_transport"},
    {"/asyncio/streams.py", "._drain_helper", RANK_FOR_EVENT, AWAITS_UNKNOWN},
    {"/asyncio/selector_events.py", "", RANK_FOR_EVENT, AWAITS_SOCKET},
    {"/asyncio/base_subprocess.py", "._wait", RANK_FOR_EVENT, AWAITS_CHILD, "_pid"},
    {"/asyncio/subprocess.py", "Process.wait", RANK_FOR_EVENT, AWAITS_CHILD},
    {"/anyio/_backends/_asyncio.py", "SocketStream.receive", RANK_FOR_EVENT, AWAITS_SOCKET, .covers_callee = true},
    {"/anyio/_backends/_asyncio.py", "SocketStream.send", RANK_FOR_EVENT, AWAITS_SOCKET, .covers_callee = true},

    {"/asyncio/tasks.py", "wait_for", RANK_FOR_TASKS, AWAITS_TASKS, ""},
    {"/asyncio/tasks.py", "_wait", RANK_FOR_TASKS, AWAITS_TASKS, ""}, /* _cancel_and_wait too */
    {"/asyncio/tasks.py", "Iterator._wait_for_one", RANK_FOR_TASKS, AWAITS_TASKS, "_todo", .covers_callee = true},
    {"", "TaskGroup.__aexit__", RANK_FOR_TASKS, AWAITS_TASKS, "_tasks"},
    {"", "TaskGroup._aexit", RANK_FOR_TASKS, AWAITS_TASKS, "_tasks"},
    {"/asyncio/locks.py", "", RANK_FOR_TASKS, AWAITS_LOCK},
    {"/asyncio/queues.py", "", RANK_FOR_TASKS, AWAITS_LOCK},
    {"", "Lock.acquire", RANK_FOR_TASKS, AWAITS_LOCK},
    {"", "Semaphore.acquire", RANK_FOR_TASKS, AWAITS_LOCK},

    {"", "Server.serve_forever", RANK_SERVING, AWAITS_SOCKET},
    /* These servers sleep in a loop while other tasks do the work. */
    {"/uvicorn/server.py", "Server.main_loop", RANK_SERVING, AWAITS_SOCKET, .covers_callee = true},
    {"/aiohttp/web.py", "_run_app", RANK_SERVING, AWAITS_SOCKET, .covers_callee = true},
    {"/gunicorn/workers/ggevent.py", "Worker.run", RANK_SERVING, AWAITS_SOCKET, .covers_callee = true},

    {"/gevent/hub.py", "sleep", RANK_FOR_EVENT, AWAITS_TIMER},
    {"/gevent/_socketcommon.py", "", RANK_FOR_EVENT, AWAITS_SOCKET},
    {"/gevent/_socket3.py", "", RANK_FOR_EVENT, AWAITS_SOCKET},
    {"/gevent/ssl.py", "", RANK_FOR_EVENT, AWAITS_SOCKET},
    {"/gevent/select.py", "", RANK_FOR_EVENT, AWAITS_UNKNOWN},
    {"/gevent/selectors.py", "", RANK_FOR_EVENT, AWAITS_UNKNOWN},
    {"/gevent/_fileobjectposix.py", "", RANK_FOR_EVENT, AWAITS_PIPE},
    {"/gevent/os.py", "waitpid", RANK_FOR_EVENT, AWAITS_CHILD},
    {"/gevent/os.py", "", RANK_FOR_EVENT, AWAITS_UNKNOWN},
    {"/gevent/subprocess.py", "", RANK_FOR_EVENT, AWAITS_CHILD},
    {"/gevent/threadpool.py", "", RANK_FOR_EVENT, AWAITS_LOCK},
    {"/gevent/pool.py", "Group.join", RANK_FOR_TASKS, AWAITS_TASKS, "greenlets"},
};

static const Rule *rule_of(Code *code) {
    if (!code) return NULL;
    while (!code->has_rule && code->rule < Py_ARRAY_LENGTH(rules)) {
        const Rule *rule = &rules[code->rule];
        code->has_rule = function_is(&code->function, rule->file, rule->name);
        code->rule += !code->has_rule;
    }
    return code->has_rule ? &rules[code->rule] : NULL;
}

const Rule *rule_for(Code *innermost, Code *caller) {
    const Rule *outer = rule_of(caller);
    return outer && outer->covers_callee ? outer : rule_of(innermost);
}
