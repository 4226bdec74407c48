package containerd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/types/task"

	"github.com/bobbin-run/bobbin/container/executor"
)

const (
	handoverDir = "handover"
	secretsDir  = "secrets"
)

// closeHandover removes the handover directory once the executor has emptied it. The executor waits
// for that, because the task could otherwise write there, outside its limit on disk.
func (r *Runtime) closeHandover(ctx context.Context, id string) error {
	const longestPause = 50 * time.Millisecond
	for pause := 100 * time.Microsecond; ; pause = min(pause+pause/8, longestPause) {
		err := syscall.Rmdir(r.path(id, handoverDir))
		if err == nil || errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if !errors.Is(err, syscall.ENOTEMPTY) {
			return os.NewSyscallError("rmdir", err)
		}
		if pause > longestPause/8 {
			if state, err := r.taskState(ctx, id); state != task.Status_RUNNING {
				return err
			}
		}
		time.Sleep(pause)
	}
}

// handSecrets puts the secrets in memory, in a file that the executor reads and unlinks.
func (r *Runtime) handSecrets(spec Spec, files *filesystem) error {
	if len(spec.Secrets) == 0 {
		return nil
	}
	content := executor.EncodeSecrets(lastOfEachName(spec.Secrets))
	t := tree{dir: r.path(spec.ID)}
	t.mkdir(secretsDir, 0o700, superuser)
	t.do(func() error {
		options := fmt.Sprintf("size=%d,nr_inodes=4,mode=700,uid=%d,gid=%d", len(content), spec.UID, spec.GID)
		const flags = syscall.MS_NOSUID | syscall.MS_NODEV | syscall.MS_NOEXEC
		return os.NewSyscallError("mount tmpfs", syscall.Mount("tmpfs", t.path(secretsDir), "tmpfs", flags, options))
	})
	t.file(secretsDir+"/"+executor.SecretsFile, content, 0o400, spec.owner())
	files.mountPoint(executor.Secrets, true)
	files.bind(t.path(secretsDir), executor.Secrets, "rw")
	return errors.Join(t.err, files.err)
}
