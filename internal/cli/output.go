package cli

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/localizer/unpack"
)

const parallelDownloads = 8

func (a *app) outputCommand() *cobra.Command {
	var failed bool
	cmd := &cobra.Command{
		Use:   "output JOB DIR",
		Short: "Download what a job's tasks left in /task/out",
		Long: "Download what a job's tasks left in /task/out, to DIR/STAGE/INDEX/. A task that left nothing gets no\n" +
			"directory, and outputs that a later stage read are not kept.\n\n" +
			"Nothing is overwritten: each DIR/STAGE must be absent or empty, and appears only when it is whole.",
		Example: "  bobbin output last results\n  bobbin output last reports --failed",
		Args:    takes("JOB", "DIR"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			job, err := a.getJob(ctx, args[0])
			if err != nil {
				return err
			}
			written, err := a.writeOutputs(ctx, job, args[1], failed)
			switch c := job.GetCounters(); {
			case err != nil:
				return err
			case !job.GetOutcome().Ended():
				a.console.say("%s has not finished: wrote the outputs of %s so far", job.GetId(), plural(written, "task"))
			case c.GetFailed() > 0 && !failed:
				a.console.say("wrote the outputs of %s; --failed adds what the %s left", plural(written, "task"), plural(c.GetFailed(), "failed task"))
			case written == 0:
				a.console.say("%s has no outputs: tasks leave them in /task/out", job.GetId())
			case job.GetOutcome() != v1.Job_SUCCEEDED:
				a.console.say("wrote the outputs of %s; the job itself did not succeed", plural(written, "task"))
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&failed, "failed", false, "add what the last attempts of failed tasks left, such as test reports")
	return cmd
}

// checkOutputDir refuses a place where a stage's outputs would meet other files.
func checkOutputDir(dir, stage string) error {
	if dir == "" {
		return usagef("DIR is empty: write . for the current directory")
	}
	if !filepath.IsLocal(stage) {
		return fmt.Errorf("stage %q cannot be the name of a directory here", stage)
	}
	target := filepath.Join(dir, stage)
	info, err := os.Lstat(target)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var entries []fs.DirEntry
	if err == nil && info.IsDir() {
		entries, err = os.ReadDir(target)
	}
	switch {
	case err != nil:
		return usagef("cannot write to %s: %v", target, rootCause(err))
	case !info.IsDir() || len(entries) > 0:
		return usagef("%s already exists, and new outputs would mix with it: remove it, or choose another directory", target)
	}
	return nil
}

// writeOutputs returns the number of tasks whose outputs it wrote.
func (a *app) writeOutputs(ctx context.Context, job *v1.Job, dir string, withFailed bool) (int, error) {
	for _, stage := range job.GetStages() {
		if err := checkOutputDir(dir, stage.GetName()); err != nil {
			return 0, err
		}
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return 0, usagef("cannot write to %s: %v", dir, rootCause(err))
	}
	staging, err := os.MkdirTemp(dir, ".bobbin-")
	if err != nil {
		return 0, usagef("cannot write to %s: %v", dir, rootCause(err))
	}
	defer os.RemoveAll(staging)

	written := 0
	group, downloading := errgroup.WithContext(ctx)
	group.SetLimit(parallelDownloads)
	err = a.eachTask(downloading, &v1.ListTasksRequest{Job: job.GetId()}, func(task *v1.Task) error {
		blob := task.GetOutput()
		if withFailed && task.GetState() == v1.Task_FAILED {
			blob = lastFailure(task).GetOutput().GetBlob()
		}
		if blob == nil {
			return nil
		}
		if err := checkOutputDir(dir, task.GetStage()); err != nil {
			return err
		}
		written++
		target := filepath.Join(staging, task.GetStage(), strconv.Itoa(int(task.GetIndex())))
		group.Go(func() error {
			if err := a.persist(downloading, func() error { return a.download(downloading, job.GetId(), blob, target) }); err != nil {
				return fmt.Errorf("the output of %s: %w", task.GetId(), err)
			}
			return nil
		})
		return nil
	})
	if err := cmp.Or(group.Wait(), err); err != nil {
		return 0, err
	}
	return written, moveStages(staging, dir)
}

func (a *app) download(ctx context.Context, job string, blob *v1.Blob, target string) error {
	if err := cmp.Or(os.RemoveAll(target), os.MkdirAll(filepath.Dir(target), 0o777)); err != nil {
		return err
	}
	body, err := a.client.ReadBlob(ctx, &v1.ReadBlobRequest{Job: job, Sha256: blob.GetSha256()})
	if err != nil {
		return err
	}
	defer body.Close()
	hash := sha256.New()
	hashed := io.TeeReader(body, hash)
	if _, err := unpack.Tar(ctx, hashed, target, unpack.Options{Access: unpack.Plain}); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, hashed); err != nil {
		return err
	}
	if hex.EncodeToString(hash.Sum(nil)) != blob.GetSha256() {
		return errors.New("the manager's copy is damaged: it does not match its digest")
	}
	return nil
}

func moveStages(staging, dir string) error {
	stages, err := os.ReadDir(staging)
	if err != nil {
		return err
	}
	for _, stage := range stages {
		// The download took time, in which something else may have come.
		if err := checkOutputDir(dir, stage.Name()); err != nil {
			return err
		}
		target := filepath.Join(dir, stage.Name())
		if err := os.Remove(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err := os.Rename(filepath.Join(staging, stage.Name()), target); err != nil {
			return err
		}
	}
	return nil
}
