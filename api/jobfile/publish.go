package jobfile

import (
	"errors"
	"path"

	"google.golang.org/protobuf/proto"

	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// PublishesPerTask reports whether each task of a stage has a target of its own.
func PublishesPerTask(stage *v1.StageSpec) bool { return perTask(stage.GetPublish().GetTo()) }

// Target returns where a task of a normalized stage publishes, or nil.
func Target(spec *v1.JobSpec, stage *v1.StageSpec, index int) *v1.Publish {
	if stage.GetPublish() == nil {
		return nil
	}
	target := proto.CloneOf(stage.GetPublish())
	// Normalize has made this same replacement.
	target.To, _ = valuesOf(spec, stage, index).replace(target.GetTo())
	return target
}

func checkPublish(spec *v1.JobSpec, l located) error {
	if l.stage.GetPublish() == nil {
		return nil
	}
	at, count := l.at.key("publish").key("to"), 1
	if PublishesPerTask(l.stage) {
		// Without items, two tasks show whether the index tells targets apart.
		count = max(len(l.stage.GetItems()), min(2, int(l.stage.GetTasks())))
	}
	// owners has the task of each target, and parents a task for each directory above one.
	owners, parents := map[string]int{}, map[string]int{}
	for index := range count {
		to, err := parseTarget(l.stage.GetPublish().GetTo(), valuesOf(spec, l.stage, index))
		if err != nil {
			return at.errorf("%v", err)
		} else if to.Kind == source.File && l.stage.GetPublish().GetCredential() != "" {
			return l.at.key("publish").key("credential").errorf("a file:// target takes no credential")
		}
		place := path.Join("/", to.Bucket, to.Path)
		other, overlaps := parents[place]
		for dir := place; !overlaps && dir != "/"; dir = path.Dir(dir) {
			if other, overlaps = owners[dir]; !overlaps {
				parents[dir] = index
			}
		}
		if overlaps {
			return at.errorf("tasks %d and %d would publish to the same place, or one inside the other: make their items differ, or add {index}", other, index)
		}
		owners[place] = index
	}
	return nil
}

func parseTarget(template string, v values) (source.Source, error) {
	to, err := v.replace(template)
	if err != nil {
		return source.Source{}, err
	}
	s, err := source.Parse(to)
	if to == "" || source.IsLocalPath(to) || (err == nil && s.Kind != source.S3 && s.Kind != source.File) {
		return s, errors.New("publish needs `to`: an s3:// prefix, or a file:// directory on the nodes")
	}
	return s, err
}
