package jobfile

import (
	"cmp"
	"net/url"
	"strings"

	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// Local is one use of a path on the submitter's machine. The job is valid once each has been Set.
type Local struct {
	// Path is as it was typed, with parameters replaced.
	Path string
	// Resource is the job's own, or stands in for an image.
	Resource *v1.Resource

	stage *v1.StageSpec
	at    field
}

// Locals returns the resources and image archives of a job that lie on the submitter's machine.
// Its error is an *Error.
func Locals(spec *v1.JobSpec) ([]Local, error) {
	var locals []Local
	for _, l := range locate(spec) {
		for i, r := range withImage(l.stage) {
			at := l.at.key("resources").index(i).key("source")
			if i == len(l.stage.GetResources()) {
				at = l.at.key("image")
			}
			path, err := valuesOf(spec, l.stage, 0).replace(r.GetSource())
			switch {
			case err != nil:
				return nil, at.errorf("%v", err)
			case !source.IsLocalPath(path):
				continue
			case perTask(r.GetSource()):
				return nil, at.errorf("%.100q is a path on this machine, which is uploaded once for all tasks, so it cannot depend on "+
					"{index} or {item}: give its directory as the resource, and use the placeholder in the command", source.Redact(path))
			}
			locals = append(locals, Local{path, r, l.stage, at})
		}
	}
	return locals, nil
}

// Set points the job at an uploaded blob.
func (l Local) Set(sha256, name string) {
	name = strings.ToValidUTF8(name, "\uFFFD")
	l.Resource.Name = cmp.Or(l.Resource.GetName(), name)
	// Escaping also keeps braces in a file's name from being taken for a placeholder.
	l.Resource.Source = "upload://" + sha256 + "/" + url.PathEscape(name)
	if l.Resource.GetType() == v1.Resource_IMAGE {
		l.stage.Image = ArchivePrefix + l.Resource.GetSource()
	}
}

// Errorf returns an *Error at the place where the path is named.
func (l Local) Errorf(format string, args ...any) error { return l.at.errorf(format, args...) }
