import "./health.css";
import { Activity } from "lucide-react";
import { useStatus } from "../../api/queries";
import { Empty, LinkButton, Loaded, Page } from "../../ui";
import { SetAside } from "./SetAside";
import { Analytics, Feeds, Outputs } from "./Tables";
import { Troubles } from "./Troubles";

export default function Health() {
  const status = useStatus();
  return (
    <Page title="Health" summary="Whether rows are coming in, keeping up and getting out.">
      <Loaded query={status}>
        {({ items, alarms }) =>
          items.length || alarms.length ? (
            <>
              {!status.error && <Troubles status={{ items, alarms }} />}
              <Feeds items={items} />
              <Analytics items={items} />
              <Outputs items={items} />
              <SetAside items={items} />
            </>
          ) : (
            <Empty
              icon={Activity}
              title="Nothing is running yet"
              action={<LinkButton to="/feeds/new">Add a feed</LinkButton>}
            >
              Feeds, analytics and their outputs report here.
            </Empty>
          )
        }
      </Loaded>
    </Page>
  );
}
