import "./health.css";
import { Activity } from "lucide-react";
import { useStatus } from "../../api/queries";
import { useCan } from "../../api/roles";
import { Empty, LinkButton, Loaded, Page } from "../../ui";
import { SetAside } from "./SetAside";
import { Analytics, Feeds, Outputs, Shards } from "./Tables";
import { Troubles } from "./Troubles";

export default function Health() {
  const status = useStatus();
  const [canOperate, canEdit] = [useCan("operator"), useCan("editor")];
  return (
    <Page title="Health" summary="Whether rows are coming in, keeping up and getting out.">
      <Loaded query={status}>
        {({ items, alarms }) =>
          items.length || alarms.length ? (
            <>
              {!status.error && <Troubles status={{ items, alarms }} />}
              <Feeds items={items} />
              <Analytics items={items} />
              <Shards items={items} />
              <Outputs items={items} />
              {canOperate && <SetAside items={items} />}
            </>
          ) : (
            <Empty
              icon={Activity}
              title="Nothing is running yet"
              action={canEdit && <LinkButton to="/feeds/new">Add a feed</LinkButton>}
            >
              Feeds, analytics and their outputs report here.
            </Empty>
          )
        }
      </Loaded>
    </Page>
  );
}
