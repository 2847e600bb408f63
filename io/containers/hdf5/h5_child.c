/* Each rank forks one child before MPI starts, and calls on it over a socket, one task at a time:
 *
 *   1. The parent sends a head, with the task and copies of its descriptors, and then the request. The child
 *      is a copy of the program, so a task travels as its address.
 *   2. The child runs the task, which sets its limits by the size of the file and reports each step.
 *   3. It answers with a head, then the reply and the data, or else a message.
 *
 * The parent waits in poll, so that it can still be stopped. What HDF5 does over a damaged file becomes a
 * failure of that call, and a child that has died is not replaced, since it is too late to fork:
 *
 *   a crash or an abort   closes the socket, and waitpid tells the cause
 *   an endless loop       runs out of CPU time between two steps; waiting for slow storage uses none
 *   a giant allocation    meets RLIMIT_DATA */
#include "h5_child.h"

#include "arithmetic.h"
#include "file.h"
#include "h5.h"
#include "stop.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define LEAST_MEMORY_BYTES (64 * QD_MIB)
#define MAX_METADATA_BYTES (256 * QD_MIB) /* a larger file is mostly weights */
#define BYTES_A_SECOND (64 * QD_MIB)
enum { MEMORY_PER_FILE_BYTE = 64, LEAST_STEP_SECONDS = 4, STATUS_OF_A_LOOP = 99 };

typedef struct {
    qd_h5_task task;
    uint64_t n_request_bytes, n_data_bytes, n_fds;
} call_head;

typedef struct {
    uint64_t n_reply_bytes;
    enum { DONE, INPUT_FAILED, SYSTEM_FAILED } outcome;
    uint32_t padding;
} answer_head;

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(2 * sizeof(int))];
} fd_message;

static struct {
    pid_t pid; /* 0 unless it runs */
    int socket, error;
} child = {.error = ECHILD};

static volatile sig_atomic_t seconds_in_step, max_step_seconds = LEAST_STEP_SECONDS;

void qd_parcel_put(qd_parcel *parcel, const void *bytes, size_t n_bytes) {
    if (n_bytes) qd_text_append(&parcel->bytes, bytes, n_bytes);
}

void qd_parcel_put_string(qd_parcel *parcel, const char *string) {
    qd_parcel_put(parcel, string, strlen(string) + 1);
}

void qd_parcel_take(qd_parcel *parcel, void *bytes, size_t n_bytes) {
    parcel->is_short |= !qd_within(parcel->n_taken, n_bytes, parcel->bytes.length);
    if (n_bytes == 0) return;
    if (parcel->is_short) {
        memset(bytes, 0, n_bytes);
        return;
    }
    memcpy(bytes, parcel->bytes.data + parcel->n_taken, n_bytes);
    parcel->n_taken += n_bytes;
}

const char *qd_parcel_take_string(qd_parcel *parcel) {
    parcel->is_short |= parcel->n_taken >= parcel->bytes.length;
    if (parcel->is_short) return "";
    const char *string = parcel->bytes.data + parcel->n_taken;
    parcel->n_taken += strlen(string) + 1;
    return string;
}

void qd_h5_call_free(qd_h5_call *call) {
    qd_text_free(&call->request.bytes);
    qd_text_free(&call->reply.bytes);
}

static bool send_all(int socket, const void *bytes, uint64_t n_bytes) {
    for (uint64_t done = 0; done < n_bytes;) {
        ssize_t n = send(socket, (const char *)bytes + done, n_bytes - done, MSG_NOSIGNAL);
        if (n < 0 && errno != EINTR) return false;
        if (n > 0) done += (uint64_t)n;
    }
    return true;
}

static bool receive_all(int socket, void *bytes, uint64_t n_bytes) {
    for (uint64_t done = 0; done < n_bytes;) {
        ssize_t n = recv(socket, (char *)bytes + done, n_bytes - done, MSG_WAITALL);
        if (n == 0 || (n < 0 && errno != EINTR)) return false;
        if (n > 0) done += (uint64_t)n;
    }
    return true;
}

/* The child's side. */

void qd_h5_child_step(void) {
    seconds_in_step = 0;
}

static void count_second(int number) {
    (void)number;
    if (++seconds_in_step > max_step_seconds) _exit(STATUS_OF_A_LOOP);
}

static void limit_growth(uint64_t n_bytes) {
    FILE *usage = fopen("/proc/self/statm", "re");
    char line[128], *field = usage ? fgets(line, sizeof line, usage) : NULL;
    uint64_t n_data_pages = 0; /* the sixth number */
    for (int i = 0; field && i < 6; i++) n_data_pages = strtoull(field, &field, 10);
    if (usage) fclose(usage);
    struct rlimit limit;
    if (n_data_pages == 0 || getrlimit(RLIMIT_DATA, &limit) != 0) return;
    limit.rlim_cur = qd_min(limit.rlim_max, n_data_pages * (uint64_t)sysconf(_SC_PAGESIZE) + n_bytes);
#ifndef QD_SANITIZED /* it holds on to what was freed */
    setrlimit(RLIMIT_DATA, &limit);
#endif
}

void qd_h5_child_allow(uint64_t file_bytes, uint64_t n_buffer_bytes) {
    uint64_t n_bytes =
        LEAST_MEMORY_BYTES + MEMORY_PER_FILE_BYTE * qd_min(file_bytes, MAX_METADATA_BYTES) + n_buffer_bytes;
    max_step_seconds = (sig_atomic_t)qd_min(LEAST_STEP_SECONDS + n_bytes / BYTES_A_SECOND, SIG_ATOMIC_MAX);
    limit_growth(n_bytes);
}

static bool receive_head(int socket, call_head *head, qd_h5_call *call) {
    fd_message control;
    struct iovec part = {.iov_base = head, .iov_len = sizeof *head};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    if (recvmsg(socket, &message, MSG_WAITALL) != sizeof *head || !CMSG_FIRSTHDR(&message)) return false;
    *call = (qd_h5_call){.n_fds = head->n_fds, .n_data_bytes = head->n_data_bytes};
    memcpy(call->fds, CMSG_DATA(&control.header), call->n_fds * sizeof *call->fds);
    return true;
}

static bool answer(int socket, qd_h5_task task, qd_h5_call *call) {
    unsigned long n_failures = qd_count_system_failures();
    qd_h5_child_step();
    errno = 0;
    qd_status status = task(call);
    if (status == QD_OK) status = qd_text_status(&call->reply.bytes);
    for (size_t i = 0; i < call->n_fds; i++) close(call->fds[i]);
    if (status == QD_OK)
        return send_all(socket, &(answer_head){.n_reply_bytes = call->reply.bytes.length},
                        sizeof(answer_head)) &&
               send_all(socket, call->reply.bytes.data, call->reply.bytes.length) &&
               send_all(socket, call->data, call->n_data_bytes);
    answer_head head = {.outcome = qd_count_system_failures() > n_failures ? SYSTEM_FAILED : INPUT_FAILED};
    if (head.outcome == SYSTEM_FAILED && strstr(qd_message(), "out of memory")) {
        qd_set_message("HDF5 ran out of memory over it; unless the job has too little, " QD_DAMAGED);
        head.outcome = INPUT_FAILED;
    }
    head.n_reply_bytes = strlen(qd_message());
    return send_all(socket, &head, sizeof head) && send_all(socket, qd_message(), head.n_reply_bytes);
}

/* The launcher waits for all who hold its pipes, and would show what libc says of a corrupt heap. */
static void detach(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int nothing = open("/dev/null", O_RDWR);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fd != child.socket) dup2(nothing, fd);
    static const int ignored[] = {SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
    for (size_t i = 0; i < QD_COUNT(ignored); i++) signal(ignored[i], SIG_IGN);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = count_second, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_PROF, &(struct itimerval){.it_interval.tv_sec = 1, .it_value.tv_sec = 1}, NULL);
}

static _Noreturn void serve(void) {
    detach();
    call_head head;
    qd_h5_call call;
    for (bool is_first = true; receive_head(child.socket, &head, &call); is_first = false) {
        if (is_first) qd_h5_start();
        /* The last task's limit must not keep this one's request out. */
        qd_h5_child_step();
        if (head.n_request_bytes > QD_MIB) qd_h5_child_allow(0, 2 * head.n_request_bytes);
        qd_text_repeat(&call.request.bytes, '\0', head.n_request_bytes);
        if (call.request.bytes.failed) _exit(ENOMEM);
        if (!receive_all(child.socket, call.request.bytes.data, head.n_request_bytes)) break;
        if (!answer(child.socket, head.task, &call)) break;
        qd_h5_call_free(&call);
    }
    _exit(0);
}

/* The parent's side. */

/* Returns how it ended, as waitpid tells it. One that is dying keeps its own cause. */
static int end_child(void) {
    int ending = 0;
    if (!child.pid) return ending;
    kill(child.pid, SIGKILL);
    while (waitpid(child.pid, &ending, 0) < 0 && errno == EINTR) continue;
    close(child.socket);
    child.pid = 0;
    child.error = ECHILD;
    return ending;
}

static void end_child_at_exit(void) {
    end_child();
}

void qd_h5_child_start(void) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        child.error = errno;
        return;
    }
    pid_t pid = fork();
    child.error = errno;
    child.socket = ends[pid == 0];
    close(ends[pid != 0]);
    if (pid == 0) serve();
    if (pid < 0) {
        close(child.socket);
        return;
    }
    child.pid = pid;
    atexit(end_child_at_exit);
}

static qd_status explain_end(void) {
    int ending = end_child();
    if (WIFEXITED(ending) && WEXITSTATUS(ending) == STATUS_OF_A_LOOP)
        return qd_fail("HDF5 went into an endless loop over it; " QD_DAMAGED);
    if (WIFEXITED(ending) && WEXITSTATUS(ending) == ENOMEM) return qd_fail_memory();
    if (WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL)
        return qd_fail("HDF5 was killed while it read it; unless the job has too little memory, " QD_DAMAGED);
    return qd_fail("HDF5 crashed on it; " QD_DAMAGED);
}

static bool send_call(qd_h5_task task, const qd_h5_call *call) {
    call_head head = {.task = task,
                      .n_request_bytes = call->request.bytes.length,
                      .n_data_bytes = call->n_data_bytes,
                      .n_fds = call->n_fds};
    size_t n_fd_bytes = call->n_fds * sizeof *call->fds;
    fd_message control = {.bytes = {0}};
    control.header =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(n_fd_bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), call->fds, n_fd_bytes);
    struct iovec part = {.iov_base = &head, .iov_len = sizeof head};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = CMSG_SPACE(n_fd_bytes)};
    return sendmsg(child.socket, &message, MSG_NOSIGNAL) == sizeof head &&
           send_all(child.socket, call->request.bytes.data, head.n_request_bytes);
}

static qd_status await_answer(void) {
    struct pollfd socket = {.fd = child.socket, .events = POLLIN};
    for (int n_ready; (n_ready = poll(&socket, 1, 1000)) <= 0;)
        if (n_ready == 0) QD_TRY(qd_check_stop());
    return QD_OK;
}

static qd_status exchange(qd_h5_task task, qd_h5_call *call, answer_head *head) {
    if (!send_call(task, call)) return explain_end();
    QD_TRY(await_answer());
    if (!receive_all(child.socket, head, sizeof *head)) return explain_end();
    qd_text *reply = &call->reply.bytes;
    qd_text_repeat(reply, '\0', head->n_reply_bytes);
    QD_TRY(qd_text_status(reply));
    if (!receive_all(child.socket, reply->data, reply->length)) return explain_end();
    if (head->outcome == DONE && !receive_all(child.socket, call->data, call->n_data_bytes))
        return explain_end();
    return QD_OK;
}

qd_status qd_h5_child_run(qd_h5_task task, qd_h5_call *call) {
    QD_TRY(qd_text_status(&call->request.bytes));
    errno = child.error;
    if (!child.pid) return qd_fail_errno("cannot start a process for HDF5");
    answer_head head = {0};
    qd_status status = exchange(task, call, &head);
    if (status != QD_OK) {
        end_child(); /* it is in the middle of an answer */
        return status;
    }
    if (head.outcome == DONE) return QD_OK;
    qd_set_message("%s", qd_parcel_take_string(&call->reply));
    if (head.outcome == SYSTEM_FAILED) qd_blame_system();
    return QD_FAILED;
}
