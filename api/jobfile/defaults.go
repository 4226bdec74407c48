package jobfile

import (
	"cmp"
	"path"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// alternatives are keys of which a stage that gives one takes none from the top.
var alternatives = [][]string{{"tasks", "items", "nodes"}, {"command", "shell", "localize_only"}}

// applyDefaults hands the stage keys at the top of a file to its stages, or makes its only stage of them.
func (r *reader) applyDefaults(spec *v1.JobSpec, defaults *v1.StageSpec) error {
	if len(spec.GetStages()) > MaxStages {
		return normalizeJob(spec)
	}
	runs := len(defaults.GetCommand()) > 0 || defaults.GetShell() != "" || defaults.GetLocalizeOnly()
	if !r.wrote("stages") && (runs || (!spec.GetOpen() && spec.GetDriver() == nil)) {
		spec.Stages = []*v1.StageSpec{{}}
		r.inherited["stages[0]"] = ""
	}
	if err := r.checkLists(located{defaults, ""}); err != nil {
		return err
	}
	size := 0
	for _, l := range locate(spec) {
		if err := r.checkLists(l); err != nil {
			return err
		}
		r.inherit(l, proto.CloneOf(defaults), spec.GetParams())
		if size += proto.Size(l.stage); size > MaxSpecBytes {
			return tooLarge()
		}
	}
	return nil
}

func (r *reader) wrote(at field) bool {
	_, ok := r.places[at]
	return ok
}

// checkLists refuses what a spec could not tell from a key that was left out.
func (r *reader) checkLists(l located) error {
	switch {
	case r.wrote(l.at.key("items")) && len(l.stage.GetItems()) == 0:
		return l.at.key("items").errorf("items is empty, so there is nothing to run")
	case r.wrote(l.at.key("command")) && r.wrote(l.at.key("shell")):
		return l.at.key("shell").errorf("give command or shell, not both")
	}
	return nil
}

// inherit takes defaults apart.
func (r *reader) inherit(l located, defaults *v1.StageSpec, params map[string]string) {
	r.inheritEnv(l, defaults.GetEnv())
	r.inheritResources(l, defaults.GetResources(), params)
	defaults.Env, defaults.Resources = nil, nil

	forAll := keyNames(containerKeys())
	defaults.ProtoReflect().Range(func(fd protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		name := string(fd.Name())
		overriding := []string{name}
		for _, group := range alternatives {
			if slices.Contains(group, name) {
				overriding = group
			}
		}
		overridden := slices.ContainsFunc(overriding, func(key string) bool { return r.wrote(l.at.key(key)) })
		if !overridden && (!l.single() || slices.Contains(forAll, name)) {
			l.stage.ProtoReflect().Set(fd, v)
			r.inherited[l.at.key(name)] = field(name)
		}
		return true
	})
}

// takes is false for a default that is meant for the tasks of a stage, where there is no stage.
func (l located) takes(text string) bool { return !l.single() || !perTask(text) }

func (r *reader) inheritEnv(l located, env map[string]string) {
	for name, value := range env {
		if _, own := l.stage.GetEnv()[name]; own || !l.takes(value) {
			continue
		}
		if l.stage.Env == nil {
			l.stage.Env = map[string]string{}
		}
		l.stage.Env[name] = value
		r.inherited[l.at.key("env").key(name)] = field("env").key(name)
	}
}

func (r *reader) inheritResources(l located, resources []*v1.Resource, params map[string]string) {
	own := map[string]bool{}
	for _, resource := range l.stage.GetResources() {
		own[mergeName(resource, params)] = true
	}
	for i, resource := range resources {
		if (len(own) == 0 || !own[mergeName(resource, params)]) && l.takes(resource.GetSource()) {
			r.inherited[l.at.key("resources").index(len(l.stage.GetResources()))] = field("resources").index(i)
			l.stage.Resources = append(l.stage.Resources, resource)
		}
	}
}

// mergeName is the name that a resource will have, if it is valid.
func mergeName(r *v1.Resource, params map[string]string) string {
	raw, _ := values{params: params}.replace(r.GetSource())
	name := path.Base(raw)
	if s, err := source.Parse(raw); err == nil {
		name = s.Name()
	}
	return path.Clean(cmp.Or(r.GetName(), name))
}
